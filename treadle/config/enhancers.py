"""The groups of a config that turn an enhancer on."""

from collections.abc import Mapping
from typing import Any

from engine.config.data_settings import DataSettings
from engine.config.schema import group, setting
from engine.config.types import Settings
from engine.errors import ConfigError
from middleware.learn.settings import SilSettings
from middleware.model_based.settings import MbMpoSettings, MbpoSettings, check_suits_mbpo
from middleware.reward_models.settings import models_in
from policies.algorithms import BUILT_IN

ENHANCERS: dict[str, type[Settings]] = {"sil": SilSettings, "mbpo": MbpoSettings, "mb_mpo": MbMpoSettings}
_ALGORITHMS = {"sil": ("a2c", "ppo"), "mbpo": ("sac", "td3", "ddpg"), "mb_mpo": ("mb-mpo",)}


def enhancer_groups(own: Mapping[str, Any], trains_on: str) -> dict[str, Settings]:
    """The groups that are set, having refused those that this algorithm cannot take."""
    kind = setting(own, "policy.type")
    groups = {name: group(own, name, settings) for name, settings in ENHANCERS.items() if own.get(name) is not None}
    for name in groups:
        usual = _ALGORITHMS[name]
        if not (kind in usual if kind in BUILT_IN else trains_on == BUILT_IN[usual[0]][1].trains_on):
            raise ConfigError(f"{name} works with {' or '.join(usual)}, and not with {kind}. Set {name}=null.")
    if "mbpo" in groups:
        check_suits_mbpo(own)
    if isinstance(sil := groups.get("sil"), SilSettings) and _preloads(sil, own):
        sil.preload, groups["data"] = True, group(own, "data", DataSettings)
    return groups


def _preloads(sil: SilSettings, own: Mapping[str, Any]) -> bool:
    has_data = setting(own, "data.source", None) is not None
    if sil.preload and not has_data:
        raise ConfigError("sil.preload needs episodes. Set data.source, or unset it.")
    if sil.preload is None:  # a demonstration's recorded rewards are not on the scale of a model that learns from it
        return has_data and not any(model.needs_data for model in models_in(own).values())
    return sil.preload
