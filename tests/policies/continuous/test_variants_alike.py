"""For IQL and each variant of SAC and TD3: its settings take effect, and its compiled update is the eager one."""

from copy import deepcopy

import pytest
import torch

import policies
from engine import ConfigError
from engine.checkpoint import weights_sha256
from engine.compiler.native.building import missing_compiler
from engine.config.documents import expand, merge
from engine.config.schema import setting
from policies.algorithms import BUILT_IN
from tests.policies.batches import VECTOR, random_batch
from tests.policies.continuous.test_continuous import ARM
from tests.policies.core.test_settings import CHANGES, keys

SOFT = {"learn.actor_period": 2}
# Each one's settings for these tests, and another value for each key of its own.
CASES = {
    "tqc": ({"quantiles": 5}, {"quantiles": 4, "dropped_quantiles": 1}),
    "crossq": ({**SOFT, "model.renorm_warmup": 2}, {"model.renorm_warmup": 1, "model.renorm_momentum": 0.5}),
    "droq": (SOFT, {"model.dropout": 0.5, "target_critics": 1, "model.norm": "none"}),
    "simba": ({}, {"twin": True}),
    "td7": ({"model.embedding_size": 4, "learn.target_period": 2}, {"model.embedding_size": 3}),
    "sac-gsde": ({}, {"model.initial_std": 0.5}),
    "td3-bc": ({}, {"learn.alpha": 0.1}),
    "iql": ({}, {"learn.expectile": 0.9, "learn.beta": 0, "learn.weight_cap": 0.5}),
}
# The parent's code reads these, in the same way for every variant.
INHERITED = ("type", "nstep", "discount_factor", "normalize.", "collect.", "explore.", "action_noise", "model.type")
INHERITED += ("model.kwargs", "model.compile", "model.encoder", "learn.optimizer.", "learn.batch_size", "learn.warmup")
INHERITED += ("learn.updates_per_step", "learn.target_period_unit", "learn.adam_epsilon", "learn.grad_clip")
INHERITED += ("assessment.", "noise_period")  # and these are not for an update


def built(name, changes, **keywords):
    small = {"model.hidden_sizes": [8], "model.critic_hidden_sizes": [8]}
    cfg = merge(expand({**small, **CASES[name][0]}), expand(changes))
    return getattr(policies, BUILT_IN[name][0])(VECTOR, ARM, cfg, seed=0, **keywords)


@pytest.mark.parametrize("name", CASES)
def test_each_setting_changes_what_is_learned_or_is_refused_by_name(name):
    usual = built(name, {}, compile=False)
    batch = random_batch(built("tqc", {}, compile=False), rows=8)

    def outcome(changes):
        torch.manual_seed(0)
        policy = built(name, changes, compile=False)
        for _ in range(4):
            policy.learn_on_batch(batch)
        return weights_sha256(policy.get_weights())

    plain, ignored, refused = outcome({}), [], {}
    assert outcome({}) == plain
    values = CHANGES | {"model.activation": "tanh"} | CASES[name][1]
    for key in (key for key in keys(BUILT_IN[name][1]) if not key.startswith(INHERITED)):
        value = values[key](setting(usual.cfg.model_dump(), key)) if callable(values[key]) else values[key]
        try:
            ignored += [key] * (outcome({key: value}) == plain)
        except ConfigError as error:
            refused[key] = str(error)
    assert ignored == []
    assert [key for key, message in refused.items() if key not in message or key in CASES[name][1]] == []


@pytest.mark.skipif(missing_compiler() is not None, reason="needs a C++ compiler")
@pytest.mark.parametrize("name", CASES)
def test_compiled_equals_eager_update_for_update(name):
    changes = {"learn.adam_epsilon": 1e-4, **({"critics": 3, "target_critics": 2} if name == "droq" else {})}
    eager, compiled = (built(name, changes, compile=mode) for mode in (False, True))
    player = built("tqc", {}, compile=False)
    for step in range(6):
        batch, stats = random_batch(player, seed=step), []
        compiled.rng = deepcopy(eager.rng)
        for policy in (eager, compiled):
            torch.manual_seed(step)
            stats.append(policy.learn_on_batch(batch))
        torch.testing.assert_close(*stats, rtol=1e-3, atol=2e-5)
        for part in ("weights", "targets"):
            torch.testing.assert_close(eager.state_dict()[part], compiled.state_dict()[part], rtol=1e-5, atol=2e-5)
    assert (compiled.compile_plan.compiles, compiled.compile_plan.sizes["update"].compiled) == (True, {32})
