"""On Taxi, which fails on a masked action. The best return is about 7.9, and a taxi that never delivers gets -200."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from policies.networks.distributions import Categorical, EpsilonGreedy
from tests.learning.checks import check, train_small

pytestmark = pytest.mark.learning

SETTINGS = {
    "ppo": (
        *("run.env_steps=240_000", "env.num_envs=16", "policy.collect.steps_per_env=64", "policy.gae_lambda=0.8"),
        *("policy.learn.batch_size=256", "policy.learn.epochs=8", "policy.learn.entropy_weight=0.03"),
        "policy.normalize.rewards=true",
    ),
    "dqn": (
        *("run.env_steps=80_000", "policy.nstep=1", "policy.learn.batch_size=128"),
        *("policy.learn.updates_per_step=0.125", "policy.learn.target_period=400"),
    ),
}
BOTH = ("policy.discount_factor=0.95", "policy.learn.learning_rate=3e-3", "policy.model.hidden_sizes=[64]")


class MaskedTaxi(gym.Wrapper):
    """Taxi with the mask of its `info` in the observation. It fails on a masked action. `masks` off allows all."""

    def __init__(self, masks=True):
        super().__init__(gym.make("Taxi-v4"))
        self.masks = masks
        self.observation_space = spaces.Dict(observation=self.env.observation_space, action_mask=spaces.MultiBinary(6))

    def reset(self, **kwargs):
        state, info = self.env.reset(**kwargs)
        return self.observation(state, info), info

    def step(self, action):
        assert self.mask[action], f"action {action} is masked"
        state, *outcome, info = self.env.step(action)
        return self.observation(state, info), *outcome, info

    def observation(self, state, info):
        self.mask = info["action_mask"] if self.masks else np.ones(6, np.int8)
        return {"observation": state, "action_mask": self.mask}


def taxi_return(preset, seed, masks=True):
    return train_small(preset, seed, *BOTH, *SETTINGS[preset], env=partial(MaskedTaxi, masks)).eval_return


@pytest.mark.parametrize("preset", SETTINGS)
def test_taxi_is_learned_with_no_masked_action_and_not_as_soon_without_masks(preset):
    check(partial(taxi_return, preset), lambda value: value >= 0, ablation=partial(taxi_return, preset, masks=False))


@pytest.mark.parametrize(("preset", "distribution"), [("ppo", Categorical), ("dqn", EpsilonGreedy)])
def test_the_taxi_catches_a_policy_that_ignores_its_mask(preset, distribution, monkeypatch):
    monkeypatch.setattr(distribution, "masked", lambda self, mask: self)
    with pytest.raises(AssertionError, match="is masked"):
        taxi_return(preset, 0)
