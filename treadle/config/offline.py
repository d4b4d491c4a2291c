"""What a config may hold when its policy trains on a dataset."""

from collections.abc import Mapping
from typing import Any

from engine.config.data_settings import DataSettings
from engine.config.schema import EngineSettings, PlaceSettings, PrioritySettings, group, setting
from engine.config.types import Settings
from engine.errors import ConfigError


def offline_groups(own: Mapping[str, Any], engine: EngineSettings, learns_from: str) -> dict[str, Settings]:
    """The groups that such a run has beside `policy`, having refused each setting that it would ignore."""
    kind = setting(own, "policy.type")
    idle = ["run.collectors"] * bool(engine.run.collectors)
    idle += [key for key in _changed("env", engine.env) if key in ("env.num_envs", "env.info_keys")]
    idle += ["replay.size"] * (setting(own, "replay.size", None) is not None)
    _refuse(idle, f"{kind} trains on the whole of data.source, and collects nothing")
    if engine.env.id is None:  # the other `env` keys wait for `treadle eval --env`
        idle = [key for key in _changed("eval", engine.eval) if key != "eval.every" or engine.eval.every]
        _refuse(idle + ["run.evaluators"] * engine.run.evaluators, "without env.id, nothing is evaluated")
    groups: dict[str, Settings] = {"data": group(own, "data", DataSettings)}
    if learns_from == "transitions":
        return {**groups, "replay": group(own, "replay", PrioritySettings)}
    idle = []
    if isinstance(replay := own.get("replay"), Mapping) and replay.keys() == {"device"}:
        groups["replay"] = group(own, "replay", PlaceSettings)
    elif replay is not None:
        idle.append("replay")
    idle += ["reward_model"] * ((setting(own, "reward_model.type", None) or "none") != "none")
    _refuse(idle, f"{kind} draws rows evenly, and learns from the {learns_from} as they were recorded")
    return groups


def _changed(name: str, settings: Settings) -> list[str]:
    fields = type(settings).model_fields
    return [f"{name}.{key}" for key, value in settings if value != fields[key].default]


def _refuse(keys: list[str], because: str) -> None:
    if keys:
        raise ConfigError(f"{' and '.join(keys)} would have no effect: {because}. Leave that unset.")
