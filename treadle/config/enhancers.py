"""The groups of a config that turn a stage on."""

from collections.abc import Mapping
from typing import Any

from engine.config.schema import group, setting
from middleware.enhancers import EnhancerSettings
from middleware.learn.settings import SilSettings
from middleware.model_based.settings import MbMpoSettings, MbpoSettings
from middleware.sample.settings import HerSettings
from policies.core.settings import TrainsOn

ENHANCERS: dict[str, type[EnhancerSettings]] = {
    each.key: each for each in (HerSettings, SilSettings, MbpoSettings, MbMpoSettings)
}


def enhancer_groups(own: Mapping[str, Any], trains_on: TrainsOn) -> dict[str, EnhancerSettings]:
    """The groups that are set, each held against the rest of the config."""
    groups = {name: group(own, name, settings) for name, settings in ENHANCERS.items() if own.get(name) is not None}
    for each in groups.values():
        each.check_with(own, trains_on)
    return groups


def implied_stages(cfg: Mapping[str, Any]) -> dict[str, Mapping[str, object]]:
    """By config key, the stages that it turns on."""
    implied = {key: settings.stages for key, settings in ENHANCERS.items() if cfg.get(key)}
    if steepness := setting(cfg, "policy.epsilon_ladder", None):
        ladder = {"type": "epsilon_ladder", "after": "ModelExchanger", "kwargs": {"steepness": steepness}}
        implied["policy.epsilon_ladder"] = {"epsilon_ladder": ladder}
    return implied
