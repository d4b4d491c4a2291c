"""The group `log`. A logger that is named is imported, so that its mistakes show at once."""

from collections.abc import Mapping
from typing import Any

from engine.config.parts import Kind, Part
from engine.config.types import Settings

LOGGERS = Kind(
    "logger",
    "treadle.loggers",
    {
        "wandb": "middleware.monitor.loggers.to_wandb:WandbLogger",
        "mlflow": "middleware.monitor.loggers.to_mlflow:MlflowLogger",
    },
    supplied=("cfg",),
)


class LogSettings(Settings):
    to: Any = None  # a part, or a list of them
    diagnostics: bool = True


def loggers_in(given: object) -> dict[str, Part]:
    """The parts that a value of `log.to` names, by their keys."""
    if isinstance(given, list | tuple):
        return {f"log.to.{index}": Part.check(each, f"log.to.{index}") for index, each in enumerate(given)}
    return {} if given is None else {"log.to": Part.check(given, "log.to")}


def checked_log(settings: Mapping[str, object]) -> dict[str, object]:
    """The group of a whole config, with its loggers' defaults filled in."""
    log = LogSettings.check(settings.get("log"), "log")
    parts = [
        part.with_kwargs(LOGGERS.filled(LOGGERS.find(part.type, key), part.kwargs, key)).model_dump()
        for key, part in loggers_in(log.to).items()
    ]
    return {**dict(log), "to": parts if isinstance(log.to, list | tuple) else next(iter(parts), None)}
