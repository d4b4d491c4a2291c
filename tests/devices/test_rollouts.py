"""Environments that work in tensors stay on the device."""

from pathlib import Path

import pytest
import torch

import treadle
from engine import ConfigError, NonFiniteError
from engine.data.columns import leaves
from engine.data.transfers import opened, to_host
from tests.devices.runs import brief, crossings_by_iteration, weights_after
from tests.devices.test_graphs import replays  # noqa: F401
from tests.engine.envs.test_tensor_envs import CLASSIC, TENSOR, TENSOR_RUNS, by_copy, changed, collected, nan_at_two
from tests.resume.stopping import resume
from tests.tensor_envs import COUNTED, COUNTED_EPISODES, Counting, Lab, Mixed, Reach, Simulator
from treadle.inference.saved import evaluate_run


def on(device, compile="true"):
    return f"run.device={device}", f"run.compile={compile}"


def devices_of(fragment):
    return {column.device.type for _, column in leaves(opened(fragment))}


def test_a_replayed_rollout_has_the_known_rows(graph_device, replays):  # noqa: F811
    fragments, ctx = collected(Counting, TENSOR, *on(graph_device), iterations=7)
    assert (by_copy(fragments[0]), by_copy(fragments[6]), len(replays)) == (COUNTED, COUNTED, 4)
    assert by_copy(fragments[5]) != COUNTED  # so the next replay did not write over it
    assert (devices_of(fragments[6]), ctx.metrics) == ({graph_device}, COUNTED_EPISODES)


@pytest.mark.parametrize("env", [*CLASSIC, "treadle.envs:BitFlip", Reach, Mixed])
def test_a_graph_collects_what_eager_torch_does(env, graph_device, replays):  # noqa: F811
    limit = "env.kwargs.max_episode_steps=2"
    runs = [collected(env, TENSOR, limit, *on(graph_device, mode), steps=3, iterations=6) for mode in ("true", "false")]
    graphed, eager = ([to_host(fragment) for fragment in fragments] for fragments, _ in runs)
    torch.testing.assert_close(graphed, eager, rtol=0, atol=1e-6)
    assert len(replays) == 3
    assert any((now != then).any() for (_, now), (_, then) in zip(leaves(graphed[3]), leaves(graphed[5]), strict=True))


class Drifting(Reach):
    wind = 0

    def step(self, state, action):
        self.wind += 0.01
        return super().step(state + self.wind, action)


def test_an_environment_that_is_not_pure_runs_eagerly_and_its_line_is_named(graph_device, said):
    runs = [collected(Drifting, TENSOR, *on(graph_device, mode), iterations=6)[0] for mode in ("auto", "false")]
    torch.testing.assert_close(*(to_host(fragments[-1]) for fragments in runs))
    assert (said("Drifting cannot be a CUDA graph"), said("of test_rollouts.py")) == ([True], [True])
    with pytest.raises(ConfigError, match="Drifting cannot be a CUDA graph"):
        collected(Drifting, TENSOR, *on(graph_device), iterations=6)


def test_a_nan_on_the_device_is_refused_by_name(device):
    with pytest.raises(NonFiniteError, match=r"\(Mine\) gave nan in observation\[0\] at step 2"):
        collected(changed(Counting, observe=nan_at_two), TENSOR, *on(device))


@pytest.mark.parametrize("settings", TENSOR_RUNS)
def test_algorithms_train_on_a_tensor_environment_there(settings, device):
    preset, *own = settings.split()
    assert all(each.isfinite().all() for each in weights_after(*brief(preset), TENSOR, *own, *on(device)).values())


def test_a_run_goes_on_on_another_device_in_mid_episode(device, said):
    first = treadle.train(*brief("ppo"), TENSOR, *on(device), progress=False)
    assert resume(first.run_dir, "run.env_steps=182", *on("cpu", "false")).updates > first.updates
    assert resume(first.run_dir, "run.env_steps=234", *on(device)).env_steps == 234
    assert not any(said("cannot go on"))


@pytest.mark.parametrize("mode", ["SameStep", "Disabled"])
def test_a_simulators_tensors_stay_on_the_device(mode, device):
    simulator = Simulator(3, device, mode)
    (fragment,), ctx = collected(simulator, *on(device), "env.info_keys=log.count")
    assert (by_copy(fragment), devices_of(fragment)) == (COUNTED, {device})
    assert ctx.metrics.pop("info/log.count") == pytest.approx([1, 2, 7 / 3, 4 / 3, 5 / 3])
    assert ctx.metrics == COUNTED_EPISODES
    assert simulator.widest_action.item() == pytest.approx(0.1)


def test_a_step_that_a_simulator_spends_on_a_reset_is_not_counted(device):
    (fragment,), ctx = collected(Simulator(3, device, "NextStep"), *on(device))
    rows = by_copy(fragment, ["valid", "reward"])
    assert (rows["valid"][0], rows["reward"][0], ctx.env_step) == ([1, 1, 0, 1, 1], [1, 2, 0, 1, 2], 12)
    assert ctx.metrics == COUNTED_EPISODES


def test_without_a_final_observation_the_one_before_stands_in_and_it_is_said(device, said):
    (fragment,), _ = collected(Lab(3, device), *on(device))
    assert fragment.next_obs.policy[:, 2, 0].tolist() == [1, 2, 2, 1, 2]
    assert said("gives no info['final_obs']") == [True]


def test_a_simulator_on_another_device_than_the_policy_works_and_says_so(device, said):
    (fragment,), ctx = collected(Simulator(3, device))
    assert (by_copy(fragment), ctx.metrics, said("every step crosses")) == (COUNTED, COUNTED_EPISODES, [True])


@pytest.mark.parametrize("preset", ["ppo", "impala", "sac"])
def test_a_run_on_a_simulator_trains_evaluates_and_resumes(preset, device, said):
    own = ("env.id=tests.tensor_envs:Lab", f"env.kwargs.on='{device}'", *on(device))
    first = treadle.train(*brief(preset), *own, progress=False)
    assert first.eval_return == 3
    assert resume(first.run_dir, "run.env_steps=200").updates > first.updates > 0


class Wide(Reach):
    observation_space = type(Reach.observation_space)(-5, 5, (500,))

    def observe(self, state):
        return state.repeat(1, 250)


def wide_simulator(num_envs, on):
    simulator = Simulator(num_envs, on)
    simulator.single_observation_space = Wide.observation_space
    read = simulator.reset, simulator.step
    simulator.reset = lambda **how: (read[0](**how)[0].repeat(1, 500), {})
    simulator.step = lambda actions: ((step := read[1](actions))[0].repeat(1, 500), *step[1:4], {})
    return simulator


@pytest.mark.parametrize("preset", ["ppo", "a2c", "impala"])
@pytest.mark.parametrize("kind", ["tensor", "simulator"])
def test_crossings_do_not_grow_with_steps_or_updates_and_carry_no_observation(preset, kind, graph_device):
    env = [TENSOR, "env.id=tests.devices.test_rollouts:Wide"]
    if kind == "simulator":
        env = ["env.id=tests.devices.test_rollouts:wide_simulator", f"env.kwargs.on='{graph_device}'"]
    for steps in (20, 30):
        settings = [*brief(preset), *env, f"policy.collect.steps_per_env={steps}", f"run.env_steps={12 * steps}"]
        settings += ["policy.learn.epochs=1"] * (preset == "ppo")
        last = crossings_by_iteration(graph_device, *settings)[-1]
        assert (last.uploads, last.waits) == {"ppo": (4, 6), "a2c": (3, 6), "impala": (2, 4)}[preset]
        assert max(last.bytes_down, last.bytes_up) < 2 * steps * 500 * 4 / 10


def test_on_gymnasium_each_step_crosses_once_each_way_and_the_updates_once_an_epoch(graph_device):
    last = crossings_by_iteration(graph_device, *brief("ppo"), "policy.learn.batch_size=13")[-1]
    assert (last.uploads - 13, last.waits - 13) == (5, 5)


def test_a_run_from_a_device_is_evaluated_on_a_machine_without_one(device):
    folder = Path(treadle.train(*brief("ppo"), TENSOR, *on(device), progress=False).run_dir)
    config = folder / "config.yaml"
    config.write_text(config.read_text().replace(f"device: {device}", "device: cuda:99"))
    assert "cuda:99" in config.read_text()
    assert evaluate_run(folder, 1, 0)["eval_return"] == 5
