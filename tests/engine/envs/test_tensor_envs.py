"""Tensor environments on the CPU. `tests/devices` has them on a device."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import treadle
from engine import ConfigError, NonFiniteError, TreadleError, make_envs, task
from engine.data.columns import leaves
from engine.data.transfers import to_host
from engine.envs.tensor.sources import BUNDLED
from middleware import StepCollector
from policies import PPOPolicy
from tests.helpers import config
from tests.recordings import few_updates
from tests.resume.stopping import assert_stops_change_nothing, small
from tests.tensor_envs import COUNTED, COUNTED_EPISODES, Counting, Mixed, Reach
from treadle.envs import BitFlip
from treadle.inference.saved import evaluate_run

CLASSIC = [name for name in BUNDLED if ":" not in name]
TENSOR = "env.type=tensor"


class Subclassed(PPOPolicy):
    """A collector cannot know what this does, so it calls it at each step."""

    def compute_actions(self, *args, **kwargs):
        return super().compute_actions(*args, **kwargs)


def collected(env, *settings, steps=5, iterations=1, policy=None):
    """Each iteration's fragment, and the last one's context."""
    cfg, fragments = config("ppo", "env.num_envs=3", f"policy.collect.steps_per_env={steps}", *settings), []
    with task.start(cfg, out=None) as running:
        envs = make_envs(cfg, env=env)
        policy = (policy or PPOPolicy)(envs.observation_space, envs.action_space, cfg.policy)
        task.use(StepCollector(cfg, policy, envs)).use(lambda ctx: fragments.append(ctx.trajectories))
        task.run(max_step=iterations)
    return fragments, running.ctx


def by_copy(fragment, names=tuple(COUNTED)):
    columns = to_host(fragment)
    return {name: columns[name].reshape(columns.reward.shape).T.tolist() for name in names}


@pytest.mark.parametrize("name", CLASSIC)
def test_a_bundled_step_is_gymnasiums_from_the_same_state(name):
    theirs, ours = gym.make(name), BUNDLED[name]()
    assert (ours.observation_space, ours.action_space) == (theirs.observation_space, theirs.action_space)
    assert ours.max_episode_steps == theirs.spec.max_episode_steps
    theirs.reset(seed=0)
    theirs.action_space.seed(0)
    # All over the state space, so that walls, top speeds and endings are met.
    high = {"Acrobot-v1": [3, 3, 6, 12], "Pendulum-v1": [7, 8], "CartPole-v1": [2.5, 3, 0.22, 3]}.get(name)
    box = spaces.Box(-np.float32(high), np.float32(high), seed=0) if high else theirs.observation_space
    box.seed(0)
    states, actions, steps = [box.sample() for _ in range(2000)], [], []
    for state in states:
        theirs.reset()
        theirs.unwrapped.state = state.astype(float)
        actions.append(theirs.action_space.sample())
        steps.append(theirs.step(actions[-1])[:3])
    obs, reward, terminated = map(np.array, zip(*steps, strict=True))
    state, own_reward, own_terminated = ours.step(torch.tensor(np.array(states)), torch.tensor(np.array(actions)))
    np.testing.assert_allclose(ours.observe(state), obs, rtol=1e-4, atol=1e-4 if name == "Acrobot-v1" else 2e-6)
    np.testing.assert_allclose(own_reward, reward, rtol=1e-5, atol=1e-5)
    assert own_terminated.tolist() == terminated.tolist()
    assert terminated.any() == (name != "Pendulum-v1")


@pytest.mark.parametrize("name", CLASSIC)
def test_a_bundled_episode_starts_where_gymnasiums_do(name):
    theirs, ours = gym.make(name), BUNDLED[name]()
    torch.manual_seed(0)
    starts, own = np.array([theirs.reset(seed=seed)[0] for seed in range(2000)]), ours.observe(ours.reset(2000))
    shares = [0, 0.25, 0.5, 0.75, 1]
    gaps = np.quantile(own, shares, axis=0) - np.quantile(starts, shares, axis=0)
    assert (abs(gaps) <= 0.08 * np.ptp(starts, axis=0)).all()


def test_bit_flip_is_gymnasiums_and_never_starts_solved():
    theirs, ours, rng = BitFlip(3), BUNDLED["treadle.envs:BitFlip"](3), np.random.default_rng(0)
    assert not ours.is_success(ours.reset(1000)).any()
    for seed in range(50):
        obs, action = theirs.reset(seed=seed)[0], rng.integers(3)
        state = {
            "bits": torch.tensor(obs["observation"][None] > 0),
            "goal": torch.tensor(obs["desired_goal"][None] > 0),
        }
        state, reward, terminated = ours.step(state, torch.tensor([action]))
        obs, *outcome, _, _ = theirs.step(action)
        assert [reward.item(), terminated.item()] == outcome
        assert all(ours.observe(state)[name][0].tolist() == part.tolist() for name, part in obs.items())


@pytest.mark.parametrize("policy", [None, Subclassed], ids=["by the fragment", "by the step"])
def test_time_limits_resets_and_last_observations(policy):
    (fragment,), ctx = collected(Counting, TENSOR, policy=policy)
    assert by_copy(fragment) == COUNTED
    assert fragment.action.max() <= 1
    assert (ctx.metrics, ctx.env_step, ctx.env_episode) == (COUNTED_EPISODES, 15, 4)


def test_an_environment_may_write_each_step_into_the_same_tensors():
    class Reusing(Counting):
        seen, paid = torch.zeros(3, 1), torch.zeros(3)

        def step(self, state, action):
            state, reward, terminated = super().step(state, action)
            return state, self.paid.copy_(reward), terminated

        def observe(self, state):
            return self.seen.copy_(state["count"])

    assert by_copy(collected(Reusing, TENSOR)[0][0]) == COUNTED


def test_a_long_fragment_and_the_next_one_follow_on():
    fragments, ctx = collected(Counting, TENSOR, steps=35, iterations=2)
    counts = [count for each in fragments for count in by_copy(each)["obs"][2]]
    assert counts == [step % 3 for step in range(70)]
    assert (set(ctx.metrics["collect/return"]), ctx.env_episode) == ({3, 6}, 35 + 2 * 23)


def test_frames_are_stacked_and_memory_forgets_as_on_the_host():
    (fragment,), _ = collected(Counting, TENSOR, "env.frame_stack=2", "policy.model.memory=gru")
    assert fragment.obs[:, 1, :, 0].tolist() == [[0, 0], [0, 1], [1, 2], [0, 0], [0, 1]]
    assert fragment.next_obs[:, 1, :, 0].tolist() == [[0, 1], [1, 2], [2, 3], [0, 1], [1, 2]]
    ((_, state),) = leaves(to_host(fragment).state_in)
    assert (state[:, 1] == 0).all(-1)[[0, 2, 3]].tolist() == [True, False, True]


def test_nested_spaces_and_masks():
    (fragment,), _ = collected(Mixed, TENSOR, steps=30)
    assert fragment.reward.all()
    assert fragment.action.shape == (30, 3, 2)


def test_draws_follow_the_seed_and_leave_the_global_generator_alone():
    def first_obs(seed):
        envs = make_envs(config("ppo", TENSOR, seed=seed), env=Reach)
        return [envs.reset().tolist(), envs.reset().tolist()]

    before = torch.get_rng_state()
    assert first_obs(0) == first_obs(0) != first_obs(1)
    assert first_obs(0)[0] != first_obs(0)[1]
    assert torch.equal(torch.get_rng_state(), before)


def changed(base, **members):
    return type("Mine", (base,), members)


def nan_at_two(self, state):
    return state["count"] / (state["count"] != 2) * (state["count"] != 2)


@pytest.mark.parametrize("policy", [None, Subclassed], ids=["by the fragment", "by the step"])
@pytest.mark.parametrize(
    ("env", "message"),
    [
        (changed(Counting, observe=nan_at_two), r"environment 0 \(Mine\) gave nan in observation\[0\] at step 2"),
        (changed(Reach, step=lambda _, s, a: (s, s[:, 0] / 0, s[:, 0] > 9)), r"\(Mine\) gave a reward of -?inf"),
        (changed(Counting, observe=nan_at_two), r"Fix the environment\. "),  # it takes no wrappers
        (changed(Reach, step=lambda _, s, a: (s, s[:, 0], s[:, 0] / 0)), "Mine's terminated should be booleans"),
        (changed(Counting, step=lambda _, s, a: ({"last": s["last"]}, a, a > 9)), "Mine.step should give a state"),
        (changed(Reach, step=lambda _, s, a: (s, s[:, :1], s[:, 0] > 9)), r"Mine's reward .* \[3\], but .* \[3, 1\]"),
        (changed(Reach, step=lambda _, s, a: (s, s[:, 0], False)), "Mine's terminated should be a tensor"),
        (changed(Reach, step=lambda _, s, a: (s, 0, 0, 0, {})), r"\(state, reward, terminated\), but it gave 5"),
        (changed(Reach, step=lambda _, s, a: (s.double(), s[:, 0], s[:, 0] > 9)), "a state like reset's.*float64"),
        (changed(Reach, reset=lambda _, n: torch.zeros(2)), r"state from Mine.reset should have the shape \[3\]"),
        (changed(Reach, observe=lambda _, s: s[:, :1]), r"Mine's observation .* \[3, 2\], but it has \[3, 1\]"),
        (changed(Mixed, observe=lambda _, s: {"seen": s}), "has no part 'action_mask'"),
        (changed(Counting, observation_space=spaces.MultiDiscrete([2])), "the value 2, outside its space"),
        (changed(Reach, max_episode_steps=0), "Mine's max_episode_steps"),
        (changed(Reach, action_space=None), "Mine needs `action_space`"),
    ],
)
def test_a_faulty_environment_is_refused_by_name(env, message, policy):
    with pytest.raises((ConfigError, NonFiniteError), match=message):
        collected(env, TENSOR, policy=policy)


def test_a_step_in_place_leaves_a_constant_that_reset_gave():
    def keep_start(self):
        self.start = Counting.reset(self, 3)

    (fragment,), _ = collected(changed(Counting, __init__=keep_start, reset=lambda self, n: self.start), TENSOR)
    assert fragment.obs[:, 1, 0].tolist() == [0, 1, 2, 0, 1]


@pytest.mark.parametrize(("kwargs", "fits"), [("max_episode_steps=9", True), ("sutton_barto_reward=true", False)])
def test_many_copies_are_pointed_to_a_version_that_takes_their_arguments(kwargs, fits, caplog):
    caplog.set_level("INFO", "treadle")
    with task.start(cfg := config("ppo", "env.num_envs=32", f"env.kwargs.{kwargs}"), out=None):
        make_envs(cfg)
    assert caplog.text.count("CartPoleVectorEnv steps them at once") == 1
    assert (TENSOR in caplog.text) == fits


def test_a_mask_that_allows_nothing_is_refused():
    def observe(self, state):
        return {**Mixed.observe(self, state), "action_mask": torch.zeros(len(state), 5)}

    with pytest.raises(TreadleError, match="allows no value"):
        collected(changed(Mixed, observe=observe), TENSOR)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("env.type=tensor env.id=CartPole-v0", "no tensor version of 'CartPole-v0'. Did you mean 'CartPole-v1'"),
        ("env.type=tensor env.id=treadle.envs:Lock", "not an engine.TensorEnv"),
        ("env.id=tests.tensor_envs:Reach", "Set env.type=tensor"),
        ("env.type=tensor env.kwargs.gravity=1", "Check env.kwargs"),
        ("env.type=tensor env.wrappers=ClipAction", "wrappers does not work with env.type=tensor"),
        ("env.type=tensor env.subprocess=true", "subprocess does not work with env.type=tensor"),
    ],
)
def test_settings_that_cannot_apply_are_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        treadle.train("ppo", *settings.split())


TENSOR_RUNS = [
    "ppo policy.normalize.observations=true policy.normalize.rewards=true reward_model.type=rnd",
    "ppo env.id=tests.tensor_envs:Mixed policy.model.memory=lstm policy.model.memory_size=8 env.frame_stack=2",
    "impala env.id=Acrobot-v1 env.kwargs.max_episode_steps=20",
    "pg",
    "rainbow",
    "dqn-her-bitflip env.kwargs.bits=4",
    "sac env.id=tests.tensor_envs:Reach",
]


@pytest.mark.parametrize("settings", TENSOR_RUNS)
def test_a_run_resumes_exactly_and_can_be_evaluated(settings):
    preset, *own = settings.split()
    assert_stops_change_nothing(preset, *small(preset), TENSOR, *own, stops=(2, 5))
    assert np.isfinite(evaluate_run("stopped", 2, None)["eval_return"])


def test_collectors_in_roles_resume_exactly(workers, monkeypatch):
    monkeypatch.setattr("engine.distributed.driver._SILENCE_WHEN_STOPPING", 60)  # a busy machine can seem silent
    assert_stops_change_nothing("ppo", *small("ppo"), TENSOR, "run.collectors=2", stops=(3,))


@pytest.mark.parametrize("preset", ["a2c", "a3c", "appo", "ddpg", "td3", "r2d2", "ngu", "sil", "mbpo", "mb-mpo"])
def test_the_other_algorithms_train(preset):
    assert treadle.train(preset, *small(preset), *few_updates(preset)[1:], TENSOR, progress=False).updates > 3


def test_ppo_learns_cartpole_and_plays_gymnasiums():
    settings = ("env.num_envs=32", "run.env_steps=40_000", "run.compile=false", "eval.every=null", "eval.episodes=1")
    result = treadle.train("ppo-cartpole", TENSOR, *settings, "policy.learn.epochs=8", progress=False)
    agent, env = treadle.load(result.run_dir), gym.make("CartPole-v1")
    obs, steps, ended = env.reset(seed=0)[0], 0, False
    while not ended:
        obs, _, *flags, _ = env.step(agent.act(obs))
        steps, ended = steps + 1, any(flags)
    assert steps > 150  # a random policy lasts about 20
