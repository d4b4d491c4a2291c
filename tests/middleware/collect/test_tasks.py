import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import middleware as m
import treadle
from engine import ConfigError, Task, WiringError, make_envs
from engine.checkpoint import weights_sha256
from engine.data.batch import to_arrays
from policies import MAMLPolicy
from tests.helpers import config, run
from tests.learning.checks import logged
from tests.recordings import cheap_enhancer
from tests.resume.stopping import assert_stops_change_nothing, small
from treadle.envs import Navigation
from treadle.training import use_recipe

TWO_BY_THREE = "policy.collect.tasks=2", "policy.collect.episodes=3", "env.num_envs=2"


class Lengths(gym.Env):
    """Task n lasts n steps, and pays n at each."""

    observation_space, action_space = spaces.Box(0, 9, (1,)), spaces.Discrete(2)
    task = 9

    def sample_tasks(self, count):
        return list(range(1, count + 1))

    def set_task(self, task):
        self.task = task

    def reset(self, *, seed=None, options=None):
        self.left = self.task
        return np.float32([self.left]), {}

    def step(self, action):
        self.left -= 1
        return np.float32([self.left]), self.task, not self.left, False, {}


def collector(env, *assignments):
    cfg = config("maml", *TWO_BY_THREE, *assignments, env=env)
    envs = make_envs(cfg)
    policy = MAMLPolicy(envs.observation_space, envs.action_space, cfg.policy, seed=0)
    return m.TaskCollector(cfg, policy, envs), policy, cfg


def vector(mode):
    return lambda num_envs: SyncVectorEnv([Lengths] * num_envs, autoreset_mode=mode)


@pytest.mark.parametrize("env", [Lengths, lambda: gym.wrappers.TimeLimit(Lengths(), 9), *map(vector, AutoresetMode)])
def test_each_round_has_its_episodes_and_every_real_step_counts(env):
    ctx = run(collector(env)[0])
    episodes = to_arrays(ctx.episodes)
    assert episodes.task[:, 0].tolist() == [0] * 6 + [1] * 6
    assert episodes.adaptation[:, 0].tolist() == [0, 0, 0, 1, 1, 1] * 2
    assert episodes.reward.tolist() == [[1, 0]] * 6 + [[2, 2]] * 6
    assert episodes.terminated.tolist() == [[True, False]] * 6 + [[False, True]] * 6
    assert (ctx.env_episode, ctx.env_step) == (12, 2 * 4 * (1 + 2))  # the second environment plays one to spare
    assert ctx.metrics["collect/return_before"] == ctx.metrics["collect/return"] == [1] * 3 + [4] * 3


def test_later_rounds_act_with_their_own_tasks_weights_and_the_policy_keeps_its_own():
    stage, policy, cfg = collector(Navigation, "policy.learn.inner_steps=2", "env.kwargs.steps=3")
    before = weights_sha256(policy.get_weights())
    ctx = run(stage, m.postprocessor(cfg, policy))
    first_steps = to_arrays(ctx.episodes).behaviour[::3, 0]  # all at the origin
    assert first_steps[0].tolist() == first_steps[3].tolist()
    assert len(np.unique(first_steps, axis=0)) == 5
    assert weights_sha256(policy.get_weights()) == before
    assert policy.learn_on_batch(ctx.train_data)["kl"] == pytest.approx(0, abs=1e-6)


def train(*assignments, **overrides):
    short = "run.env_steps=120", "eval.episodes=2", *cheap_enhancer("maml")
    return treadle.train("maml", *short, *assignments, progress=False, **overrides)


def test_tasks_follow_the_seed_and_neither_evaluating_nor_subprocesses_change_what_is_learned():
    plain = train()
    assert plain.weights_sha256 == train("eval.every=40").weights_sha256 != train(seed=1).weights_sha256
    assert plain.weights_sha256 == train("env.subprocess=true", "eval.episodes=1").weights_sha256
    assert len(set(logged(train("run.log_every=1", "policy.learn.learning_rate=0"), "collect/return_before"))) == 3
    assert logged(plain, "final/return_before") != [plain.eval_return]


def test_two_collectors_bring_tasks_of_their_own_that_the_learner_adapts_to_alike(workers):
    result = train("run.collectors=2", "policy.learn.epochs=1", "policy.normalize.observations=true", "run.log_every=1")
    assert logged(result, "env_step")[0] == 2 * 40
    assert logged(result, "train/policy_loss") == pytest.approx([0, 0], abs=1e-5)


@pytest.mark.learning
@pytest.mark.parametrize("preset", ["maml", "mb-mpo"])
def test_two_collectors_resume_exactly(preset, workers):
    assert_stops_change_nothing(preset, *small(preset), "run.collectors=2", stops=(2, 4))


def test_a_loaded_agent_adapts_from_its_meta_weights_and_can_forget():
    agent, env = treadle.load(train("env.frame_stack=2").run_dir), Navigation()

    def action_after(goal, **how):
        env.set_task(goal)
        assert len(agent.adapt(env, episodes=20, seed=0, **how)) == how.get("steps", 1)
        return agent.act(env.reset()[0])

    unadapted, weights = agent.act(env.reset()[0]), agent.policy.get_weights()
    east, west, again = (action_after([x, 0]) - unadapted for x in (1, -1, 1))
    assert west[0] < 0 < east[0] == again[0] < (action_after([1, 0], steps=2) - unadapted)[0]
    assert action_after([1, 0], learning_rate=0).tolist() == unadapted.tolist()
    action_after([1, 0])
    agent.forget()
    torch.testing.assert_close(agent.policy.get_weights(), weights, rtol=0, atol=0)
    for message, arguments in {"observation_space": [gym.make("CartPole-v1")], "one Gymnasium": [Navigation]}.items():
        with pytest.raises(ConfigError, match=message):
            agent.adapt(*arguments)
    with pytest.raises(ConfigError, match="steps"):
        agent.adapt(env, steps=0)


class Stingy(Lengths):
    def sample_tasks(self, count):
        return [1]


class ByColumn(Lengths):
    def sample_tasks(self, count):
        return {"x": [1] * count, "y": [2] * count}


class OneAtATime(Lengths):
    def sample_tasks(self):
        return 1


@pytest.mark.parametrize(
    ("message", "settings"),
    [
        ("CartPoleEnv has no sample_tasks or set_task", {"env": "CartPole-v1"}),
        (r"sample_tasks\(2\) should return 2 tasks", {"env": Stingy}),
        ("2 tasks in a list", {"env": ByColumn}),
        ("has no sample_tasks of one argument", {"env": OneAtATime}),
        ("Set env.num_envs=3 or fewer", {"env.num_envs": 4}),
        ("run.learners=1", {"run.learners": 2}),
        ("kl_weight", {"policy.learn.kl_weight": None}),
        ("mb_mpo works with mb-mpo", {"mb_mpo.horizon": 3}),
    ],
)
def test_mistakes_are_named(message, settings):
    def iterate():
        with Task().start(cfg := config("maml", *TWO_BY_THREE, **settings)) as task:
            use_recipe(cfg, progress=False)
            task.run(max_step=1)

    with pytest.raises(ConfigError, match=message):
        iterate()


def test_a_reward_model_in_a_script_is_refused():
    stage, policy, cfg = collector(Navigation)
    with pytest.raises(WiringError, match="reward_estimator has not changed"):
        run(stage, m.reward_estimator(cfg, m.RndRewardModel(cfg, policy.observation_space)))
