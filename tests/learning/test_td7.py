from dataclasses import replace
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from policies import TD7Policy
from policies.continuous import td7
from tests.learning.checks import check, train
from tests.learning.test_continuous import LINE

pytestmark = pytest.mark.learning

SMALL = {"hidden_sizes": [32, 32], "embedding_size": 16}


def test_the_embedding_of_a_state_and_action_picks_out_the_next_state():
    """Among 20 rows from one state, only the action tells where each led. Chance is 0.05."""

    def share_matched(seed, policy_class=TD7Policy):
        rng, space = np.random.default_rng(seed), spaces.Box(-1, 1, (2,))
        policy = policy_class(space, space, {"model": SMALL, "learn": {"learning_rate": 1e-3}}, seed=seed, compile=True)
        for obs, action in rng.uniform(-1, 1, (1500, 2, 64, 2)).astype(np.float32):
            rows = {"obs": obs, "action": action, "next_obs": obs + action}
            policy.learn_on_batch({**rows, "reward": np.zeros(64), "discount": np.zeros(64)})
        embedding = policy.model.actor.embedding
        action = torch.cartesian_prod(torch.linspace(-1, 1, 5), torch.linspace(-1, 1, 4))
        distances = torch.cdist(embedding.with_action(embedding(0 * action), action), embedding(action))
        return (distances.argmin(1) == torch.arange(20)).float().mean().item()

    def untrained(policy):
        embedding, *rest = td7.phases(policy)
        return [replace(embedding, every=10**9), *rest]

    ablation = partial(share_matched, policy_class=TD7Policy.with_updates(optimizer_fn=untrained))
    check(share_matched, lambda share: share >= 0.6, ablation=ablation)


class Souring(gym.Env):
    """Episodes of five steps, which pay the action. After 1,000 steps, each pays -2 less the action."""

    observation_space = action_space = LINE

    def __init__(self):
        self.steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        reward = action[0] if self.steps <= 1000 else -2 - action[0]
        return np.ones(1, np.float32), float(reward), False, self.steps % 5 == 0, {}


def test_the_checkpoint_outlasts_a_collapse():
    """The evaluation's own copy of the environment never sours."""

    def score(seed, **more):
        learn = {"learning_rate": 3e-4, "batch_size": 32, "warmup_steps": 300, "target_period": 20}
        policy = {"model": SMALL, "learn": learn, "discount_factor": 0, "explore": {"epsilon": 0.3}, **more}
        settings = "run.env_steps=4000", "replay.size=300", "eval.episodes=1"
        return train("td7", seed, *settings, policy=policy, env=Souring).eval_return

    check(score, lambda value: value >= 3, ablation=partial(score, assessment=None))
