"""Reward models and the normaliser on a device: the CPU's results, and no more crossings than are needed."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import treadle
from engine import Context, Task, checkpoint
from engine.data.batch import to_tensors
from engine.data.columns import Columns, leaves
from engine.data.transfers import device_of, to_host
from engine.devices import widest_float
from middleware import RndRewardModel, make_reward_model, normalizer_updater, reward_estimator
from middleware.reward_models.inputs import ActionFeatures
from policies import PPOPolicy
from tests.devices.runs import assert_trains_as_on_the_cpu, brief
from tests.devices.test_replay import moved
from tests.devices.traffic import Traffic, crossings_of
from tests.middleware.reward_models.test_contract import DQN, MODELS, POLE, PPO, quick, with_model
from tests.recordings import played, saved
from tests.resume.stopping import assert_stops_change_nothing

WIDTH, STEPS, ENVS = 200, 12, 4
OBS_BYTES = 4 * WIDTH * STEPS * ENVS
WITHOUT_NETWORKS = ("pwil", "pdeil")


class Wide(gym.Env):
    observation_space, action_space = spaces.Box(-9, 9, (WIDTH,)), spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._steps = 0
        return self.np_random.normal(size=WIDTH).astype(np.float32), {}

    def step(self, action):
        self._steps += 1
        return self.np_random.normal(size=WIDTH).astype(np.float32), float(action[0]), False, self._steps == 5, {}


def fragment(seed):
    rng, shape = np.random.default_rng(seed), (STEPS, ENVS)
    obs, ends = rng.normal(1, 2, (STEPS + 1, ENVS, WIDTH)).astype(np.float32), rng.random(shape) < 0.2
    return Columns(
        obs=obs[:-1],
        next_obs=obs[1:],
        action=rng.normal(size=(*shape, 2)).astype(np.float32),
        behaviour=np.zeros((*shape, 4), np.float32),
        reward=rng.random(shape, np.float32),
        terminated=ends,
        truncated=ends & False,
        valid=~np.roll(ends, 1, 0) | ends,
    )


def config_with(model, device):
    data = {"data": saved(played(Wide(), 6))} if "data" in with_model(model, Wide) else {}
    small = {"batch_size": 8} if model not in WITHOUT_NETWORKS else {}
    small |= {"ridge": 100} if model == "pdeil" else {}  # or in so many dimensions every reward is 0
    run = {"device": device, "compile": device != "cpu" and "auto"}
    return treadle.load_config("ppo", run=run, reward_model={**quick(model), **small}, env=Wide, **data)


def estimated(name, device):
    """Three fragments from the device go through the estimator. Gives the last, what crossed for it, and the model."""
    with Task().start(cfg := config_with(name, device)):
        envs = Wide()
        estimator = reward_estimator(cfg, model := make_reward_model(cfg, envs))
        estimator.on_start(None)
        for seed in range(3):
            ctx = Context(trajectories=moved(fragment(seed), device))
            with Traffic() as traffic:
                estimator(ctx)
    return ctx, traffic.crossings, model


# Each waits for the fragment's flags and for its estimate. Beside those, two waits observe, and one reads a loss.
# An imitation model's audit sends the numbers of the rows that it samples.
@pytest.mark.parametrize(
    ("name", "uploads", "waits"),
    [("rnd", 5, 5), ("icm", 5, 5), ("ngu", 7, 5), ("gail", 4, 3), ("red", 3, 2), ("trex", 3, 2), ("guided-cost", 4, 4)],
)
def test_a_model_gives_the_cpus_rewards_and_no_observation_crosses(device, name, uploads, waits):
    (there, crossings, model), (here, _, _) = estimated(name, device), estimated(name, "cpu")
    assert {column.device.type for _, column in leaves(to_tensors(there.trajectories))} == {device}
    assert {weight.device.type for weight in model.networks.parameters()} == {device}
    rewards, expected = (to_host(ctx.trajectories).reward for ctx in (there, here))
    assert np.abs(rewards - expected).mean() < 0.01 * np.abs(expected - fragment(2).reward).mean()
    assert there.metrics[f"reward/{name}/loss"] == pytest.approx(here.metrics[f"reward/{name}/loss"], rel=0.01)
    assert (crossings.uploads, crossings.waits) == (uploads, waits)
    assert max(crossings.bytes_up, crossings.bytes_down) < OBS_BYTES / 3


@pytest.mark.parametrize(("name", "uploads", "waits"), [("pwil", 6, 4), ("pdeil", 4, 3)])
def test_a_model_with_no_network_stays_there_too(device, name, uploads, waits):
    if name == "pdeil" and widest_float(torch.device(device)) is not torch.float64:
        pytest.skip("it then works on the host")
    (there, crossings, _), (here, _, _) = estimated(name, device), estimated(name, "cpu")
    rewards, expected = (to_host(ctx.trajectories).reward for ctx in (there, here))
    np.testing.assert_allclose(rewards, expected, rtol=1e-3)
    assert np.ptp(expected[fragment(2).valid]) > 0
    assert (crossings.uploads, crossings.waits) == (uploads, waits)
    assert max(crossings.bytes_up, crossings.bytes_down) < OBS_BYTES / 8


def test_the_device_finds_the_hosts_neighbours_in_a_memory_that_overflows(device):
    def bonuses(place):
        chosen = {"type": "ngu", "neighbours": 2, "memory_size": 9}
        with Task().start(cfg := treadle.load_config("ppo", f"run.device={place}", reward_model=chosen)):
            model = make_reward_model(cfg, Wide())
        long = [Columns(each, terminated=each.terminated & (each.reward < 0.2)) for each in map(fragment, range(2))]
        return [model.observe(moved(each, place))["episodic_bonus"] for each in long]

    np.testing.assert_allclose(bonuses(device), bonuses("cpu"), rtol=1e-3)


@pytest.mark.parametrize("name", ["rnd", "icm", "gail"])
def test_an_update_of_many_minibatches_crosses_once_each_way(device, name):
    ctx, _, model = estimated(name, device)
    rows = {key: column.flatten(0, 1) for key, column in to_tensors(ctx.trajectories).items()}
    crossings = crossings_of(lambda: model.update(rows))
    assert (crossings.uploads, crossings.waits) == (1, 1)
    assert crossings_of(lambda: model.estimate(rows)).waits == 0


def test_actions_are_seen_there_as_the_environment_got_them(device):
    space = spaces.Tuple([spaces.Box(0, 2, (2,)), spaces.Discrete(3, start=1), spaces.Box(0, 5, (1,), np.int32)])
    seen = ActionFeatures(space, torch.device(device))(torch.tensor([[-5, 1.5, 2, 2.6]], device=device))
    assert seen.tolist() == [[0, 1.5, 0, 1, 0, 3]]


class OfTheRelease:
    """It holds a network on the CPU, calls a built-in model, reads NumPy, and has a `device` of its own."""

    records_columns = True

    def __init__(self, cfg, observation_space, device="cpu"):
        self.network, self.rnd = torch.nn.Linear(4, 1, device=device), RndRewardModel(cfg, observation_space)

    def observe(self, trajectories):
        self.rnd.observe(trajectories)
        return {"first": trajectories.obs.numpy()[..., 0]}

    def estimate(self, batch):
        return self.network(batch.obs)[:, 0] + self.rnd.estimate(batch) + batch.first

    def update(self, batch):
        return batch.obs.numpy().mean()


class Subclass(RndRewardModel):
    def estimate(self, batch):
        return self.networks.fixed({"vector": batch.obs})[:, 0] + super().estimate(batch)


class OnDevice:
    works_on_device = True

    def __init__(self, device):
        self.scale = torch.tensor([1.0, 2, 3, 4], device=device)

    def observe(self, trajectories):
        assert {column.device for _, column in leaves(to_tensors(trajectories))} == {self.scale.device}

    def estimate(self, batch):
        batch.reward += batch.obs[:, 0] * self.scale[1:2]
        batch.obs += 7  # which must reach nothing else

    def update(self, batch):
        return {"loss": batch.obs.mean(), "size": batch.obs.abs().amax()}


@pytest.mark.parametrize("preset", ["ppo", "dqn"])
def test_users_models_get_the_hosts_tensors_unless_they_ask(device, preset):
    assert_trains_as_on_the_cpu(device, *brief(preset), reward_model=[OfTheRelease, Subclass, OnDevice])


def test_a_users_model_observes_a_dataset_on_the_device(device):
    settings = [*brief("cql"), "env.id=CartPole-v1", f"data.source={saved(played(POLE(), 3), 'pole.npz')}"]
    assert treadle.train(*settings, f"run.device={device}", reward_model=OnDevice, progress=False).updates > 0


def test_a_run_with_all_the_models_resumes_exactly_and_its_rewards_can_be_frozen_on_the_cpu(device):
    settings = [*PPO, f"run.device={device}", "run.env_steps=70"]
    assert_stops_change_nothing(*settings, stops=(3,), **with_model(" ".join(MODELS), POLE))
    saved_state = checkpoint.load(checkpoint.latest(Path("stopped")))["parts"]["reward_model"]
    assert saved_state["guided-cost"]["sampled"]
    for place in (device, "cpu"):
        frozen = {"type": "saved", "run": "stopped", "model": "trex"}
        assert treadle.train(*DQN, f"run.device={place}", reward_model=frozen, progress=False).updates > 0


def test_images_stay_on_the_device(device):
    space, pixels = (
        spaces.Box(0, 255, (16, 16, 3), np.uint8),
        np.random.default_rng(0).integers(256, size=(3, 2, 16, 16, 3)),
    )

    def bonus(place):
        with Task().start(cfg := treadle.load_config("ppo", f"run.device={place}")):
            model = RndRewardModel(cfg, space)
        model.observe(moved({"next_obs": pixels.astype(np.uint8), "valid": np.ones((3, 2), bool)}, place))
        return model.estimate(moved({"next_obs": pixels[0].astype(np.uint8)}, place))

    assert device_of(there := bonus(device)).type == device
    assert there.tolist() == pytest.approx(bonus("cpu").tolist(), rel=0.02)  # CUDA's convolutions use TF32


@pytest.mark.parametrize(("arrives", "waits"), [("on the host", 0), ("on the device", 1)])
def test_the_normaliser_counts_where_the_fragment_lies(device, arrives, waits):
    def counted(place, fragments_on):
        cfg = {"normalize": {"observations": True, "rewards": True}}
        policy = PPOPolicy(Wide.observation_space, Wide.action_space, cfg, seed=0, device=place, compile=False)
        with Task().start():
            updater = normalizer_updater(policy)
        for seed in range(3):
            ctx = Context(trajectories=moved(fragment(seed), fragments_on))
            with Traffic() as traffic:
                list(updater(ctx))
        seen = policy.normalized(policy.on_device(fragment(9)))
        return policy.normalizer.get_statistics(), to_tensors(to_host(seen)), traffic.crossings

    *there, crossings = counted(device, device if waits else "cpu")
    *here, _ = counted("cpu", "cpu")
    narrow = widest_float(torch.device(device)) is torch.float32
    torch.testing.assert_close(there, here, **({"rtol": 1e-4, "atol": 1e-5} if narrow else {}))
    assert (crossings.uploads, crossings.waits) == (2, waits)
    assert crossings.bytes_down < OBS_BYTES / 8
