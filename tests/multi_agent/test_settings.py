"""Every setting of the algorithms that need several agents takes effect, or is refused by name."""

from functools import partial

import pytest

from engine import Task
from engine.checkpoint import weights_sha256
from policies.algorithms import BUILT_IN
from tests.multi_agent.games import Visits
from tests.multi_agent.parts import config
from tests.policies.core.test_own_model import Wide
from tests.policies.core.test_settings import CHANGES, keys, walk
from treadle.training import use_recipe

ALGORITHMS = [name for name, (_, settings) in BUILT_IN.items() if settings.needs_agents]
OWN_CHANGES = {
    "graph": [],
    "learn.value_weight": 0,  # Adam hides a mere rescaling of a network that shares nothing
    "influence.weight": 9,
    "influence.clip": 1e-6,
    "influence.divergence": "jensen-shannon",
    "influence.memory_size": 3,
    "learn.moa_weight": 0,
    "mixer.size": 3,
    "mixer.hypernetwork_size": 3,
    "learn.warmup_steps": 5,
}
GAME = partial(Visits, {"a": (0, 3, "terminated"), "b": (0, 4, "truncated")}, noise=True)


def brief(preset, changes):
    usual = {"model.hidden_sizes": [4], "model.memory": "none", "learn.learning_rate": 0.1, "gae_lambda": 0.9}
    usual |= {"learn.batch_size": 4, "learn.epochs": 2, "influence.memory_size": 2}
    usual |= {"discount_factor": 0.9, "collect.steps_per_env": 4, "normalize.rewards": False}
    usual |= {"learn.warmup_steps": 0, "learn.updates_per_step": 2, "explore.epsilon": 1, "model.norm": "none"}
    usual |= {"learn.target_period": 5, "learn.target_period_unit": "updates"}
    known = set(keys(BUILT_IN[preset][1]))
    mapping = "separate" if preset == "networked-pg" else "shared"
    settings = {key: value for key, value in usual.items() if key in known} | changes
    return config(preset, GAME, f"agents.mapping={mapping}", policy=settings)


def outcome(preset, changes):
    with Task().start(cfg := brief(preset, changes)) as task:
        policies = use_recipe(cfg, progress=False)
        task.run(max_step=2)
    return weights_sha256({name: each for name, each in policies.get_weights().items() if "normalizer" not in name})


@pytest.mark.parametrize("preset", ALGORITHMS)
def test_each_setting_changes_the_trained_weights_or_is_refused_by_name(preset):
    unfit = ["normalize.observations", "normalize.rewards"] * (preset == "networked-pg")
    unfit += ["nstep"] * (preset in ("vdn", "qmix"))
    unfit += ["model.share_encoder"] * (preset in ("ca2c", "mappo"))  # a central critic shares nothing
    walk(preset, keys(BUILT_IN[preset][1]), outcome, brief(preset, {}), CHANGES | OWN_CHANGES, unfit)


def test_the_central_critic_keeps_its_settings_beside_an_actor_of_ones_own():
    changes = [{}, {"model.activation": "tanh"}, {"model.hidden_sizes": [3]}]
    assert len({outcome("ca2c", {"model.type": Wide, **each}) for each in changes}) == 3
