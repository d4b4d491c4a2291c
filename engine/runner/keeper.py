"""A run's checkpoints over time: when one is due, which is the best, and going on from one."""

import errno
import math
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from time import monotonic
from typing import Any

import torch

from engine import checkpoint
from engine.checkpoint import shelf
from engine.config.changes import refuse_changes
from engine.config.schema import RunSettings
from engine.data.columns import leaves
from engine.errors import ConfigError, NonFiniteError, TreadleError
from engine.notices import log
from engine.runner.run_folder import METRICS_FILE, write_config


class Keeper:
    def __init__(self, run_dir: Path, run: RunSettings) -> None:
        self._run_dir, self._run = run_dir, run
        self._saved_at = monotonic()
        self._best = -math.inf
        with suppress(TreadleError):  # there is none, or the next evaluation replaces a damaged one
            self._best = checkpoint.load(checkpoint.best(run_dir))["eval_return"]

    def is_due(self, steps_before: int, steps: int) -> bool:
        every, seconds = self._run.checkpoint_every, self._run.checkpoint_seconds
        if every and steps // every > steps_before // every:
            return True
        return seconds is not None and monotonic() - self._saved_at > seconds

    def save(self, state: Mapping[str, Any]) -> Path:
        _refuse_nan(state)
        folder = checkpoint.save(self._run_dir, state["counters"]["total_step"], state)
        shelf.prune(self._run_dir, self._run.keep_checkpoints)
        self._saved_at = monotonic()
        return folder

    def keep_if_best(self, state: Mapping[str, Any]) -> None:
        """Of equals, the later has had more training."""
        if state["eval_return"] >= self._best:
            _refuse_nan(state)
            shelf.save_best(self._run_dir, state)
            self._best = state["eval_return"]

    def resume(self, chosen: Path | None, cfg: Mapping[str, Any] | None, load: Callable[[Any], None]) -> Any:
        """Give `load` the chosen or latest state, and return it. Nothing in the folder changes until it has loaded."""
        found, state = shelf.listed(self._run_dir), None
        if chosen is not None and chosen not in found:
            raise ConfigError(
                f"A run goes on from a checkpoint named iteration-N, and not from {chosen.name}. "
                "The best one holds the policy alone, for eval and load."
            )
        if found:
            state = checkpoint.load(folder := chosen or found[-1])
            refuse_changes(state["config"], cfg)
            load(state)
            self._set_aside_after(folder)
            log.info(f"Going on from step {state['counters']['env_step']:,}.")
        else:
            log.warning(f"{self._run_dir} holds no checkpoint yet, so its run starts from the beginning.")
        write_config(self._run_dir, cfg)
        return state

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Say what is left of a run that a NaN or a full disk stops."""
        try:
            yield
        except NonFiniteError as error:
            raise NonFiniteError(f"{error} {self._what_is_left()}") from None
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            advice = "Make room, and go on with --resume."
            raise TreadleError(f"Cannot write ({error.strerror}). {self._what_is_left()} {advice}") from error

    def _set_aside_after(self, folder: Path) -> None:
        if prefix := shelf.set_aside_after(folder):
            with suppress(FileNotFoundError):
                shutil.copyfile(self._run_dir / METRICS_FILE, f"{prefix}{METRICS_FILE}")
            log.warning(f"The later checkpoints, and the metrics up to them, are now {prefix}*.")

    def _what_is_left(self) -> str:
        found = shelf.listed(self._run_dir)
        return f"The last good checkpoint is {found[-1]}." if found else "No checkpoint had been written yet."


def _refuse_nan(state: Mapping[str, Any]) -> None:
    """A gradient can be NaN while its loss is finite, and the next loss has not shown it yet."""
    for name, part in state["parts"].items():
        for path, value in leaves(part.get("weights", {})) if isinstance(part, dict) else ():
            if isinstance(value, torch.Tensor) and value.isnan().any():
                raise NonFiniteError(
                    f"The {name}'s weight {'.'.join(path)} is NaN after update {state['counters']['train_iter']}, "
                    "from a gradient that was not finite. Check the loss, or lower policy.learn.learning_rate."
                )
