from functools import partial

import gymnasium as gym
import pytest

from policies import R2D2Policy
from policies.networks.encoders import encoder_and_sizes
from policies.networks.shared_trunk import Trunk
from policies.q_learning.networks import RecurrentQNetwork
from tests.learning.checks import check, train_small
from tests.learning.tasks import Recall

pytestmark = pytest.mark.learning


class Forgetful(RecurrentQNetwork):
    def remember(self, encoded, state):
        return super().remember(encoded, state)[0], state


def forgetful_network(policy):
    trunk = Trunk(*encoder_and_sizes(policy.observation_space, policy.cfg.model), policy.cfg.model)
    return Forgetful(trunk, policy.action_space, policy.cfg.model, policy.cfg.dueling)


ForgetfulPolicy = R2D2Policy.with_updates("ForgetfulPolicy", make_model=forgetful_network)


def recall_success(scale, seed, policy="r2d2"):
    def env():
        return gym.wrappers.TransformReward(Recall(8), lambda reward: scale * reward)

    settings = "run.env_steps=40_000", "policy.sequence.burn_in=0", "policy.learn.updates_per_step=0.05"
    return train_small("r2d2", seed, *settings, env=env, policy=policy).eval_return / scale


@pytest.mark.parametrize("scale", [1, 1000])
def test_it_recalls_a_cue_whatever_the_size_of_the_reward(scale):
    measure = partial(recall_success, scale)
    check(measure, lambda success: success >= 0.9, ablation=partial(measure, policy=ForgetfulPolicy))
