"""Many runs in one folder, where the work can be taken up again: what `compare` and `sweep` share."""

import json
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from engine.checkpoint.run_folder import CONFIG_FILE, new_folder
from engine.config.documents import plain, read_yaml
from engine.config.saved import differences
from engine.errors import ConfigError, NonFiniteError
from engine.files import write_whole
from engine.notices import log
from engine.runner.launch import Launch
from engine.shell import quoted
from treadle import training
from treadle.config.typed import Config

_RESULT_FILE = "result.json"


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


def check_is_same_run(cfg: Config, run_dir: Path) -> None:
    """A run of an earlier release lacks the settings that came later."""
    if not (run_dir / CONFIG_FILE).exists():
        return
    saved, now = read_yaml(run_dir / CONFIG_FILE), plain(cfg)
    added = [each.key for each in differences(now, saved) if {"kwargs", "stages", "recipe"} & {*each.key.split(".")}]
    if added or any(differences(saved, now)):
        raise ConfigError(f"{run_dir} was trained with other settings. Give the command as it was, or another --out.")


def result_of(cfg: Config, run_dir: Path, progress: bool = True, sinks: Sequence[training.Sink] = ()) -> dict[str, Any]:
    """Of the run in this folder, once it is trained or resumed. One that diverges is a finding, and has an `error`."""
    if (run_dir / _RESULT_FILE).exists():
        return {**json.loads((run_dir / _RESULT_FILE).read_bytes()), "run_dir": str(run_dir)}
    out, resume = (None, run_dir) if (run_dir / CONFIG_FILE).exists() else (run_dir, None)
    try:
        result = {"seed": cfg.seed, **asdict(training.run(cfg, out, resume, progress, sinks)[0])}
    except NonFiniteError as error:
        log.warning(str(error))
        result = {"seed": cfg.seed, "error": str(error), "run_dir": str(run_dir)}
    write_whole(run_dir / _RESULT_FILE, json.dumps(result).encode())
    return result
