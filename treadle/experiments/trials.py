"""Many runs in one folder, where the work can be taken up again: what `compare` and `sweep` share."""

import json
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from engine import task
from engine.checkpoint.run_folder import CONFIG_FILE, new_folder
from engine.config.documents import plain, read_yaml
from engine.errors import ConfigError, NonFiniteError
from engine.files import write_whole
from engine.notices import log
from engine.runner.launch import Launch
from engine.shell import quoted
from treadle import training
from treadle.config.typed import Config
from treadle.experiments.configs import changed_setting
from treadle.experiments.metrics import PRUNED_FILE

RESULT_FILE = "result.json"

Outcome = dict[str, Any]  # a run's `Result` and its seed, or the `error` with which it diverged
ShouldStop = Callable[[dict[str, float]], bool]  # is shown rows of metrics, among them every evaluation
Train = Callable[[Config, Path, ShouldStop | None], Outcome]


def open_folder(out: Path | None, name: str, kind: str, summary_file: str) -> Path:
    """`summary_file` marks the folder as being of this kind."""
    try:
        folder = (out or new_folder(name)).resolve()
        if folder.exists() and any(folder.iterdir()) and not (folder / summary_file).exists():
            raise ConfigError(f"{out} holds files, and is not a {kind}. Choose a new or empty folder.")
        folder.mkdir(parents=True, exist_ok=True)
        if not (folder / summary_file).exists():
            write_whole(folder / summary_file, b"{}")
    except OSError as error:
        raise ConfigError(f"Cannot make the {kind}'s folder: {error}. Choose another.") from None
    log.info(f"If this is stopped, {how_to_go_on(folder)}.")
    return folder


def how_to_go_on(folder: Path) -> str:
    return f"give the same command with --out {quoted(folder)} to go on"


def runs_belong_to(folder: Path) -> AbstractContextManager[Launch]:
    """A run that is stopped inside says how to go on with all of them."""
    return Launch(how_to_go_on=f"Later, {how_to_go_on(folder)}.").active()


def other_setting(cfg: Config, run_dir: Path) -> str | None:
    """One with which the run in this folder was trained, if there is such a run."""
    return changed_setting(read_yaml(run_dir / CONFIG_FILE), plain(cfg)) if (run_dir / CONFIG_FILE).exists() else None


def check_is_same_run(cfg: Config, run_dir: Path) -> None:
    if other := other_setting(cfg, run_dir):
        raise ConfigError(
            f"{run_dir} was trained with other settings, such as {other}. Give the command as it was, or another --out."
        )


def finished(run_dir: Path) -> Outcome | None:
    if not (run_dir / RESULT_FILE).exists():
        return None
    return {**json.loads((run_dir / RESULT_FILE).read_bytes()), "run_dir": str(run_dir)}


def result_of(cfg: Config, run_dir: Path, should_stop: ShouldStop | None = None, progress: bool = False) -> Outcome:
    """Of the run in this folder, once it is trained or resumed. One that diverges is a finding, and has an `error`."""
    if outcome := finished(run_dir):
        return outcome
    out, resume = (None, run_dir) if (run_dir / CONFIG_FILE).exists() else (run_dir, None)
    sinks = [partial(_prune_if, should_stop, run_dir)] if should_stop else []
    try:
        outcome = {"seed": cfg.seed, **asdict(training.run(cfg, out, resume, progress, sinks)[0])}
    except NonFiniteError as error:
        log.warning(str(error))
        outcome = {"seed": cfg.seed, "error": str(error), "run_dir": str(run_dir)}
    write_whole(run_dir / RESULT_FILE, json.dumps(outcome).encode())
    return outcome


def _prune_if(should_stop: ShouldStop, run_dir: Path, row: dict[str, float]) -> None:
    if should_stop(row):
        (run_dir / PRUNED_FILE).touch()
        task.finish = True
