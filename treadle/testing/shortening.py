"""A config that goes through the same code as another, in seconds."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from engine.config.schema import RunSettings
from middleware.reward_models.settings import models_in
from treadle.config.load import changed
from treadle.config.typed import Config

# The most that a setting of such a name may be, in whichever group it is.
_MOST = {
    "num_envs": 4,
    "steps_per_env": 32,
    "episodes": 4,
    "tasks": 2,
    "epochs": 2,
    "updates_per_step": 0.25,
    "*_steps": 64,
    "*updates": 4,
    "rollouts": 16,
    "horizon": 16,
    "episodes_per_level": 2,
    "episode_size": 2,
    "target_period": 8,
}
_OF_PROCESSES = ("collectors", "evaluators", "learners", "cluster", "lockstep", "queue", "timeout", "restarts")
_LEFT_ALONE = ("kwargs", "wrappers", "run", "eval", "stages", "recipe", "log")


def shortened(cfg: Config, **run: object) -> Config:
    """In one process and eager, unless `run` says otherwise. The parts and their settings stay as they are."""
    alone = {name: RunSettings.model_fields[name].default for name in _OF_PROCESSES}
    saving = {"checkpoint_every": None, "checkpoint_seconds": None, "log_every": 1}
    changes = {**_capped(cfg), "run": {**alone, **saving, "compile": False, **run}, "log": {"to": None}}
    if cfg.env.id is not None:
        longest = min(cfg.eval.max_episode_steps, 200)
        changes["eval"] = {"every": None, "stop_value": None, "episodes": 1, "max_episode_steps": longest}
    for name, model in models_in(cfg).items():
        if own := model.shortened():
            group = changes.setdefault("reward_model", {})
            (group.setdefault(name, {}) if isinstance(cfg.reward_model.type, list | tuple) else group).update(own)
    return changed(cfg, changes)


def _capped(group: Mapping[str, Any]) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    for name in group.keys() - _LEFT_ALONE:
        most = next((most for pattern, most in _MOST.items() if fnmatchcase(name, pattern)), None)
        if isinstance(value := group[name], Mapping) and (inner := _capped(value)):
            changes[name] = inner
        elif most is not None and isinstance(value, int | float) and value > most:
            changes[name] = most
    if group.get("episodes") is not None:
        changes.pop("steps_per_env", None)  # it has no effect then, and must stay as it is
    return changes
