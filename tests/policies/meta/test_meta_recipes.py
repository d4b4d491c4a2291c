"""What the other algorithms' walkers check, for the two pipelines that adapt."""

from functools import partial

import pytest
import torch
from gymnasium import spaces

from engine import ConfigError, Task, make_envs
from engine.checkpoint import weights_sha256
from middleware.model_based.settings import MbMpoSettings
from policies.algorithms import BUILT_IN
from tests.helpers import use_stages
from tests.policies.batches import THREE, VECTOR
from tests.policies.core.test_settings import CHANGES, keys
from tests.policies.recipes import Strict
from treadle import load_config
from treadle.config.algorithms import policy_class

BRIEF = {
    "maml": {"policy.collect.tasks": 1, "policy.collect.episodes": 4},
    "mb-mpo": {
        "policy.collect.steps_per_env": 10,
        "mb_mpo.reward": "learned",
        "mb_mpo.terminated": lambda o, a, n: n[:, 0] > 9,
        "mb_mpo.rollouts": 5,
        "mb_mpo.horizon": 3,
        "mb_mpo.model": {"members": 2, "hidden_sizes": [4], "max_updates": 2},
    },
}
OTHER_VALUES = {
    **{f"policy.{key}": value for key, value in CHANGES.items()},
    "policy.model.activation": "relu",
    "policy.model.norm": "layer",
    "policy.model.init": "uniform",
    "policy.collect.tasks": 2,
    "policy.learn.inner_learning_rate": 0.2,
    "policy.learn.inner_steps": 2,
    "policy.learn.kl_target": 1e-9,
    "mb_mpo.reward": lambda o, a, n: n[:, 0],
    "mb_mpo.terminated": lambda o, a, n: n[:, 0] > 0,
    "mb_mpo.rollouts": 6,
    "mb_mpo.horizon": 2,
    "mb_mpo.starts": "initial",
    "mb_mpo.replay_size": 20,
    "mb_mpo.held_out_share": 0.5,
}


class Family(Strict):
    def sample_tasks(self, count):
        return [None] * count

    def set_task(self, task):
        """They are all alike."""


PLAIN = partial(Family, VECTOR, THREE)


def trained(preset, changes, env=PLAIN, iterations=2):
    usual = (
        "env.num_envs=2",
        "policy.model.hidden_sizes=[4]",
        "policy.learn.epochs=2",
        "policy.learn.learning_rate=0.03",
    )
    cfg = load_config(preset, *usual, **{**BRIEF[preset], **changes})
    with Task().start() as task:
        envs = make_envs(cfg, env=env)
        policy = policy_class(cfg)(envs.observation_space, envs.action_space, cfg.policy, seed=0, compile=False)
        use_stages(cfg, policy, envs)
        task.run(max_step=iterations)
    return policy, task.ctx


@pytest.mark.parametrize("preset", BRIEF)
def test_each_setting_changes_the_trained_weights_or_is_refused_by_name(preset):
    def outcome(changes):
        return weights_sha256(trained(preset, changes)[0].model.state_dict())

    names = {*keys(BUILT_IN[preset][1], "policy."), *(keys(MbMpoSettings, "mb_mpo.") if preset == "mb-mpo" else ())}
    # Every policy chooses its network by the same code, and the ensemble's settings are MBPO's.
    names = {name for name in names if not name.startswith(("policy.type", "policy.model.type", "mb_mpo.model."))}
    plain, ignored, refused = outcome({}), [], {}
    assert outcome({}) == plain
    for name in sorted(names):
        try:
            ignored += [name] * (outcome({name: OTHER_VALUES[name]}) == plain)
        except ConfigError as error:
            refused[name.removeprefix("policy.")] = str(error)
    assert ignored == []
    assert [name for name, message in refused.items() if name.rpartition(".")[2] not in message] == []
    assert refused.keys() == {
        *("model.kwargs", "model.compile", "model.encoder", "normalize.rewards"),
        *("learn.optimizer.momentum", "learn.optimizer.alpha"),  # which Adam does not have
    }


@pytest.mark.parametrize("preset", BRIEF)
def test_schedules_and_statistics_follow_the_real_steps(preset):
    changes = {"policy.learn.learning_rate": [[0, 0.001], [1000, 0]], "policy.normalize.observations": True}
    policy, ctx = trained(preset, {**changes, "env.num_envs": 1}, iterations=4)
    assert ctx.train_output["learning_rate"] == pytest.approx(0.001 * (1 - ctx.env_step / 1000))
    assert policy.get_weights()["normalizer/obs/count"] == ctx.env_step


def test_maml_heeds_masks_and_trains_the_convolutions_of_frames_inside_a_dict():
    seen = spaces.Dict(frames=spaces.Box(0, 255, (2, 8, 8, 3), "uint8"), speed=VECTOR)
    env = partial(Family, seen, spaces.Discrete(5, start=-2), masked=True)
    before, after = (trained("maml", {}, env, iterations)[0].get_weights() for iterations in (0, 1))
    firsts = [name for name, weight in before.items() if weight.shape == (32, 6, 3, 3)]
    assert {torch.equal(before[name], after[name]) for name in firsts} == {False}
    assert all(weight.isfinite().all() for weight in after.values())
