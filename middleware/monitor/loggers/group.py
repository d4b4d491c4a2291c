"""Calling a run's loggers, so that none of them can end the run or change what it learns."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from engine.config.documents import plain
from engine.config.imports import takes, where_raised
from engine.config.parts import Part
from engine.config.schema import setting
from engine.data.trees import split_tree
from engine.errors import ConfigError, TreadleError
from engine.notices import log
from engine.seeding import global_generators_put_back
from middleware.monitor.loggers.consent import note_choice
from middleware.monitor.settings import LOGGERS, loggers_in

_METHODS = {"start": ("cfg", "run_dir"), "log": ("row",), "close": ("finished",)}
_MOST_FAILURES = 3  # with none between that worked. Each may have waited long for a server


class Logger(Protocol):
    """It may also have `start(cfg, run_dir)`, `close(finished)`, and `state_dict()` with `load_state_dict(state)`."""

    def log(self, row: dict[str, float]) -> object: ...


@dataclass
class _Member:
    key: str  # in the config
    type: str
    logger: Logger
    failures: int = 0

    def call(self, method: str, *arguments: object) -> object:
        with global_generators_put_back():
            return getattr(self.logger, method)(*arguments) if hasattr(self.logger, method) else None


class LoggerGroup:
    """`states` holds those of earlier loggers too, so that one which comes back goes on with its remote run."""

    def __init__(self, cfg: Mapping[str, object]) -> None:
        self.states: dict[str, object] = {}
        self._cfg, self._chosen = cfg, setting(cfg, "log.to", None)
        self._members: dict[str, _Member] = {}
        self._started: dict[str, _Member] = {}

    def build(self) -> None:
        """Nothing is sent yet, so this can come before the run folder is made."""
        counts: Counter[str] = Counter()
        for key, part in loggers_in(None if self._members else self._chosen).items():
            counts[part.type] += 1
            self._members[f"{part.type}#{counts[part.type]}"] = _Member(key, part.type, self._built(key, part))

    def start(self, run_dir: Path) -> None:
        self.build()
        if self._members:
            note_choice(run_dir, self._chosen)
        for name, member in self._members.items():
            try:
                if name in self.states:
                    member.call("load_state_dict", self.states[name])
                member.call("start", self._shown(), run_dir)
            except Exception as error:
                raise ConfigError(
                    f"{member.key}: {member.type} cannot start: {error!r}. Put that right, or set log.to=null."
                ) from error
            self._started[name] = member

    def log(self, row: Mapping[str, float]) -> None:
        for member in self._started.values():
            if member.failures < _MOST_FAILURES:
                try:
                    member.call("log", dict(row))
                    member.failures = 0
                except Exception as error:
                    member.failures += 1
                    more = "It gets no more rows" if member.failures == _MOST_FAILURES else "The run goes on"
                    _warn(member, "take a row", error, f"{more}, and metrics.jsonl has them all.")

    def state_dict(self) -> dict[str, object]:
        for name, member in self._started.items():
            try:
                if (state := member.call("state_dict")) is not None:
                    split_tree(state, member.type, "save")
                    self.states[name] = state
            except Exception as error:
                _warn(member, "be saved", error, "The checkpoint is written without that.")
        return dict(self.states)

    def close(self, finished: bool) -> None:
        for member in self._started.values():
            try:
                member.call("close", finished)
            except Exception as error:
                _warn(member, "close", error, "The run folder is whole.")

    def _shown(self) -> dict[str, object]:
        """The config, without the loggers' own settings: one's address may hold a password that another would show."""
        return {name: group for name, group in plain(self._cfg).items() if name != "log"}

    def _built(self, key: str, part: Part) -> Logger:
        try:
            with global_generators_put_back():
                logger: Logger = LOGGERS.build(part, key, cfg=self._cfg)
        except TreadleError:
            raise
        except Exception as error:
            raise ConfigError(f"{key}: {part.type} cannot be built, {where_raised(error)}: {error!r}.") from error
        for method, arguments in _METHODS.items():
            if (method == "log" or hasattr(logger, method)) and not takes(getattr(logger, method, None), *arguments):
                raise ConfigError(
                    f"{key}: {part.type} needs the method {method}({', '.join(arguments)}) to be a logger."
                )
        if hasattr(logger, "state_dict") and not hasattr(logger, "load_state_dict"):
            raise ConfigError(f"{key}: {part.type} has state_dict but no load_state_dict, so it could not resume.")
        return logger


def _warn(member: _Member, action: str, error: Exception, outcome: str) -> None:
    log.warning(f"{member.key}: {member.type} failed to {action}: {error!r}. {outcome}")
