"""Environments, networks and files as people really write them: each works, or gets a message that names the cause."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import treadle
from engine import ConfigError, NonFiniteError, TreadleError
from tests.resume.stopping import resume, small
from treadle import load_config
from treadle.inference.saved import evaluate_run


class Given(gym.Env):
    """Always gives `obs`, `reward` and `info`, and refuses an action that `allowed` does not."""

    def __init__(self, observations, obs, actions=None, info=None, reward=0.0, allowed=lambda action: True):
        self.observation_space, self.action_space = observations, actions or spaces.Discrete(2)
        self.obs, self.info, self.reward, self.allowed = obs, info or {}, reward, allowed

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.obs, self.info

    def step(self, action):
        assert self.allowed(action)
        return self.obs, self.reward, self.np_random.random() < 0.2, False, self.info


def train(preset="ppo", *settings, **overrides):
    return treadle.train(preset, *small(preset), "run.env_steps=52", *settings, progress=False, **overrides)


def test_a_mask_in_info_goes_with_a_tuple_and_with_several_choices():
    pair, mask = spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1)]), (np.int8([0, 1]), np.int8([1, 0, 0]))

    def make():
        actions = spaces.MultiDiscrete([2, 3])
        return Given(pair, (1, [0.5]), actions, {"action_mask": mask}, allowed=lambda action: list(action) == [1, 0])

    agent = treadle.load(train(env=make).run_dir)
    assert agent.act((1, [0.5]), deterministic=False, action_mask=mask).tolist() == [1, 0]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"observations": spaces.Discrete(4, start=1), "obs": 0}, "value 0, outside its space"),
        (
            {"observations": spaces.Dict(a=spaces.MultiDiscrete([2, 3])), "obs": {"a": [1, 3]}},
            r"\['a'\] has the value 3",
        ),
        ({"observations": spaces.Box(0, 1, (2,)), "obs": [0, [1, 1]]}, "does not fit its space"),
        ({"observations": spaces.Discrete(1), "obs": 0, "reward": None}, "reward should be a number"),
    ],
)
def test_what_an_environment_should_not_give_is_named(given, message):
    with pytest.raises(ConfigError, match=message):
        train(env=lambda: Given(**given))


def test_an_agent_refuses_a_nan():
    with pytest.raises(NonFiniteError, match="observation holds a NaN"):
        treadle.load(train().run_dir).act([np.nan] * 4)


def test_wrappers_take_lists_and_evaluation_leaves_out_those_of_the_reward():
    wrappers = "[{type: ReshapeObservation, kwargs: {shape: [2, 2]}}, {type: ClipReward, kwargs: {max_reward: 0}}]"
    result = train("ppo", f"env.wrappers={wrappers}")
    assert result.eval_return == evaluate_run(Path(result.run_dir), None, None)["eval_return"] >= 8
    assert treadle.load(result.run_dir).observation_space.shape == (2, 2)


def test_a_resume_in_another_space_of_the_same_size_is_refused():
    def make(start):
        return lambda: Given(spaces.Discrete(1), 0, spaces.Discrete(2, start=start))

    with pytest.raises(ConfigError, match=r"action_space is now Discrete\(2, start=5\)"):
        resume(train(env=make(0)).run_dir, env=make(5))


def test_dict_keys_with_slashes_keep_their_own_statistics():
    space = spaces.Dict({"a/b": spaces.Box(0, 9), "a": spaces.Dict(b=spaces.Box(0, 9))})
    result = train("ppo", "policy.normalize.observations=true", env=lambda: Given(space, {"a/b": [1], "a": {"b": [7]}}))
    weights = treadle.load(result.run_dir).policy.get_weights()
    assert sorted(tensor.item() for name, tensor in weights.items() if name.endswith("/mean")) == [1, 7]


class Lazy(nn.Module):
    def __init__(self, observation_space, action_space, slip=None):
        super().__init__()
        self.actor, self.critic, self.slip = nn.LazyLinear(2), nn.LazyLinear(1), slip

    def forward(self, obs):
        return (self.actor(obs), self.value(obs)) if self.slip == "pair" else self.actor(obs)

    def value(self, obs):
        return self.critic(obs) if self.slip == "column" else self.critic(obs)[:, 0]


def test_a_network_may_have_lazy_layers_and_its_slips_are_named():
    assert treadle.load(train(policy={"model": {"type": Lazy}}).run_dir).act(np.zeros(4)) in (0, 1)
    for slip, message in [("pair", "one tensor, not a tuple"), ("column", r"\[batch\], not"), (nn.ReLU, "plain value")]:
        with pytest.raises(TreadleError, match=message):
            train(policy={"model": {"type": Lazy, "kwargs": {"slip": slip}}})


def test_what_will_have_no_effect_is_said(said):
    def make(scale):
        return Given(spaces.Discrete(1), 0, info={"score": torch.tensor(3.0)})

    result = train(
        "ppo", "policy.bonus_head={}", "env.info_keys=score", env={"id": make, "kwargs": {"scale": np.ones(2)}}
    )
    assert (sum(said("no reward model gives it a bonus")), sum(said("argument `scale`")), len(said(""))) == (1, 1, 2)
    assert '"info/score": 3.0' in Path(result.run_dir, "metrics.jsonl").read_text()


def test_commenting_out_a_groups_settings_leaves_the_presets():
    Path("mine.yaml").write_text("extends: dqn-her-bitflip\nenv:\n  kwargs:\n    # bits: 4\nreplay:\n  # size: 9\n")
    assert load_config("mine.yaml", "run.name=a") == load_config("dqn-her-bitflip", "run.name=a")
    Path("mine.yaml").write_text("extends: dqn-her-bitflip\nher:\n  # copies: 5\n")
    with pytest.raises(ConfigError, match="line 2: 'her' has no value. Write null"):
        load_config("mine.yaml")


def test_habits_from_elsewhere():
    assert load_config("a3c", "policy.model.memory=null").policy.model.memory == "none"
    assert load_config("ppo", "policy.collect.episodes=3").policy.collect.episodes == 3
    with pytest.raises(ConfigError, match="share of the run such as 50%"):
        load_config("dqn", "policy.explore.epsilon=[[0, 1], [0.1, 0.05]]")
    with pytest.raises(ConfigError, match=r"a list, such as \[64, 64\]"):
        load_config("dqn", "policy.model.hidden_sizes=64")
