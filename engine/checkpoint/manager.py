"""A run's checkpoints over time: when one is due, which is the best, and going on from one."""

import errno
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from time import monotonic
from typing import Any

import torch

from engine import checkpoint
from engine.checkpoint import store
from engine.checkpoint.run_folder import METRICS_FILE, write_config
from engine.config.changes import changes_returns, refuse_changes
from engine.config.schema import RunSettings
from engine.data.columns import leaves
from engine.errors import ConfigError, NonFiniteError, TreadleError, WorkerError
from engine.notices import log

_DISK_IS_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class CheckpointManager:
    def __init__(self, run_dir: Path, run: RunSettings) -> None:
        self._run_dir, self._run = run_dir, run
        self._saved_at = monotonic()
        self._best = self._read_best()

    def is_due(self, steps_before: int, steps: int) -> bool:
        every, seconds = self._run.checkpoint_every, self._run.checkpoint_seconds
        if every and steps // every > steps_before // every:
            return True
        return seconds is not None and monotonic() - self._saved_at > seconds

    def save(self, state: Mapping[str, Any]) -> Path:
        _refuse_nan(state)
        folder = checkpoint.save(self._run_dir, state["counters"]["total_step"], state)
        store.prune(self._run_dir, self._run.keep_checkpoints)
        self._saved_at = monotonic()
        return folder

    def keep_if_best(self, state: Mapping[str, Any]) -> None:
        """Of equals, the later has had more training."""
        if self._best is None or state["eval_return"] >= self._best["eval_return"]:
            _refuse_nan(state)
            store.save_best(self._run_dir, state)
            self._best = _without_parts(state)

    def resume(self, chosen: Path | None, cfg: Mapping[str, Any] | None, load: Callable[[Any], None]) -> Any:
        """Give `load` the chosen or latest state, and return it. Nothing in the folder changes until it has loaded."""
        found, state = store.listed(self._run_dir), None
        if chosen is not None and chosen not in found:
            fix = "The best one holds the policy alone." if "best-" in chosen.name else "Rename it so."
            raise ConfigError(f"A run goes on from a checkpoint named iteration-N, and not from {chosen.name}. {fix}")
        if found:
            state = checkpoint.load(folder := chosen or found[-1])
            refuse_changes(state["config"], cfg)
            load(state)
            steps, later = state["counters"]["env_step"], found[found.index(folder) + 1 :]
            best_is_later = bool(later and self._best and self._best["counters"]["env_step"] > steps)
            best_is_stale = best_is_later or changes_returns(state["config"], cfg)
            if unwanted := later + store.listed(self._run_dir, "best") * best_is_stale:
                self._set_aside(unwanted)
            log.info(f"Going on from step {steps:,}.")
        else:
            log.warning(f"{self._run_dir} holds no checkpoint, so its run starts from the beginning.")
            if (self._run_dir / METRICS_FILE).exists():
                self._set_aside(store.listed(self._run_dir, "best"))
        write_config(self._run_dir, cfg)
        return state

    @contextmanager
    def explaining(self, how_to_go_on: str) -> Iterator[None]:
        """Say what is left of a run that a NaN, a worker or its disk stops."""
        try:
            yield
        except NonFiniteError as error:
            raise NonFiniteError(f"{error} {self._what_is_left()}") from None
        except WorkerError as error:
            summary, newline, traceback = str(error).partition("\n")
            raise WorkerError(f"{summary} {self._what_is_left()}{newline}{traceback}") from None
        except OSError as error:
            is_own = isinstance(error.filename, str) and Path(error.filename).is_relative_to(self._run_dir)
            if is_own and error.errno not in _DISK_IS_FULL:
                raise TreadleError(
                    f"Cannot write in the run folder {self._run_dir} ({error.strerror}). If it has moved or its "
                    "disk is gone, resume the run from where the folder is now."
                ) from error
            if error.errno not in _DISK_IS_FULL:
                raise
            advice = f"Make room. {how_to_go_on}"
            raise TreadleError(f"Cannot write ({error.strerror}). {self._what_is_left()} {advice}") from error

    def _read_best(self) -> dict[str, Any] | None:
        try:
            return _without_parts(checkpoint.load(checkpoint.best(self._run_dir)))
        except TreadleError:  # there is none, or the next evaluation replaces a damaged one
            return None

    def _set_aside(self, folders: list[Path]) -> None:
        prefix = store.set_aside(self._run_dir, folders)
        with suppress(FileNotFoundError):
            shutil.copyfile(self._run_dir / METRICS_FILE, f"{prefix}{METRICS_FILE}")
        self._best = self._read_best()
        log.warning(f"What no longer belongs to this run, and a copy of its metrics so far, is now {prefix}*.")

    def _what_is_left(self) -> str:
        found = store.listed(self._run_dir)
        return f"The last good checkpoint is {found[-1]}." if found else "No checkpoint had been written yet."


def _without_parts(state: Mapping[str, Any]) -> dict[str, Any]:
    return {**state, "parts": None}


def _refuse_nan(state: Mapping[str, Any]) -> None:
    """A gradient can be NaN while its loss is finite, and the next loss has not shown it yet."""
    for name, part in state["parts"].items():
        for path, value in leaves(part.get("weights", {})) if isinstance(part, dict) else ():
            if isinstance(value, torch.Tensor) and value.isnan().any():
                raise NonFiniteError(
                    f"The {name}'s weight {'.'.join(path)} is NaN after update {state['counters']['train_iter']}, "
                    "from a gradient that was not finite. Check the loss, or lower policy.learn.learning_rate."
                )
