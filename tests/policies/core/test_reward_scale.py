"""`normalize.rewards=auto` scales rewards where an actor and a critic share layers."""

from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import middleware as m
import treadle
from engine import ConfigError, make_envs, task
from engine.data.batch import to_tensors
from policies import A2CPolicy, A3CPolicy, APPOPolicy, IMPALAPolicy, PPOPolicy
from policies.core.settings import NormalizeSettings
from policies.on_policy.settings import PPOSettings
from tests.helpers import Counter, config, run
from tests.policies.batches import THREE, VECTOR
from tests.resume.stopping import small
from treadle.training import use_recipe

PIXELS = spaces.Box(0, 255, (1, 12, 12), np.uint8)
LSTM = {"model": {"memory": "lstm", "memory_size": 4}}


def scaled(policy, reward=10.0):
    """What the loss sees of a reward, once returns of 1 and 7 are counted. Their root mean square is 5."""
    if policy.normalizer is not None and policy.normalizer.scales_rewards:
        policy.normalizer.count_returns(np.float32([1, 7]))
    return policy.normalized(to_tensors({"reward": [reward]})).reward.item()


@pytest.mark.parametrize("kind", [PPOPolicy, A2CPolicy, A3CPolicy, IMPALAPolicy, APPOPolicy])
def test_by_default_only_a_shared_trunk_has_its_rewards_scaled(kind):
    assert scaled(kind(VECTOR, THREE, LSTM)) == scaled(kind(PIXELS, THREE)) == 2
    assert scaled(kind(VECTOR, THREE, {**LSTM, "normalize": {"observations": True}})) == 2
    assert scaled(kind(VECTOR, THREE, {"normalize": {"observations": True}})) == 10
    assert scaled(kind(VECTOR, THREE, {**LSTM, "normalize": {"rewards": False}})) == 10
    assert kind(VECTOR, THREE).normalizer is None


@pytest.mark.parametrize(("setting", "seen"), [("auto", 10), (True, 20)])
def test_auto_never_enlarges_rewards(setting, seen):
    policy = PPOPolicy(VECTOR, THREE, {**LSTM, "normalize": {"rewards": setting}})
    policy.normalizer.count_returns(np.float32([0, 0, 0, 1]))  # their root mean square is a half
    assert policy.normalized(to_tensors({"reward": [10.0]})).reward.item() == seen


def test_the_settings_that_every_policy_has_still_fit():
    assert PPOSettings(normalize=NormalizeSettings(rewards=True)).normalize.rewards is True


@pytest.mark.parametrize("preset", ["mappo", "moa-ppo", "moa-a3c", "moa-impala"])
def test_a_central_critic_and_social_influence_keep_raw_rewards(preset):
    assert treadle.load_config(preset).policy.normalize.rewards is False


class OneLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(VECTOR.shape[0], 4)

    def forward(self, obs):
        return self.layer(obs)[:, :3]

    def value(self, obs):
        return self.layer(obs)[:, 3]

    def forward_with_value(self, obs):
        return self(obs), self.value(obs)


def test_a_users_shared_network_is_served_too():
    assert scaled(PPOPolicy(VECTOR, THREE, model=OneLayer())) == 2


def test_the_scale_travels_with_the_weights_once_there_is_one():
    learner, collector = PPOPolicy(VECTOR, THREE, LSTM), PPOPolicy(VECTOR, THREE, LSTM)
    untrained = learner.get_weights()
    assert untrained.keys() == learner.model.state_dict().keys()
    learner.set_weights(untrained)
    assert scaled(learner) == 2
    reward = to_tensors({"reward": [10.0]})
    collector.set_weights(learner.get_weights())
    assert collector.normalized(reward).reward.item() == 2
    collector.set_weights(untrained)
    assert collector.normalized(reward).reward.item() == 10


def test_a_warm_start_takes_the_scale_with_the_critic(said):
    first = treadle.train("ppo", *small("ppo"), "run.env_steps=52", policy=LSTM, progress=False)
    treadle.train("ppo", *small("ppo"), "run.env_steps=26", f"run.init_from={first.run_dir}", policy=LSTM, out="next")
    assert treadle.load("next").policy.get_weights()["normalizer/returns/count"] == 78
    assert not any(said("another scale"))


def run_script(*settings, **where):
    cfg = treadle.load_config("ppo", *small("ppo"), *settings, policy=LSTM)
    with task.start(cfg, **where):
        use_recipe(cfg, progress=False)
        task.run()
    return treadle.load(Path(*where.values())).policy.get_weights()


def test_a_script_whose_run_began_on_raw_rewards_resumes_exactly_under_the_default():
    raw = "policy.normalize.rewards=false"
    straight = run_script(raw, "run.env_steps=104", out="straight")
    run_script(raw, "run.env_steps=52", out="stopped")
    torch.testing.assert_close(run_script("run.env_steps=104", resume="stopped"), straight, rtol=0, atol=0)
    with pytest.raises(ConfigError, match="policy.normalize.rewards cannot change"):
        run_script("policy.normalize.rewards=true", resume="stopped")


def test_a_pipeline_with_no_updater_trains_and_is_told(said):
    cfg = config("a2c", policy=LSTM)
    envs = make_envs(cfg, env=Counter)
    policy = A2CPolicy(envs.observation_space, envs.action_space, cfg.policy)
    run(m.StepCollector(cfg, policy, envs), m.postprocessor(cfg, policy), m.trainer(cfg, policy))
    assert policy.updates == 1
    assert said("nothing scales its rewards").count(True) == 1
