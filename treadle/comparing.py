"""`treadle compare`: training each variant on each seed, in a folder where the work can be taken up again."""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from engine.config.documents import to_yaml
from engine.errors import ConfigError, NonFiniteError
from engine.files import write_whole
from engine.notices import log
from engine.runner.run_folder import CONFIG_FILE, new_folder
from treadle import training
from treadle.plots import plot_returns
from treadle.variants import Variant

_RESULT_FILE, _SUMMARY_FILE, _PLOT_FILE = "result.json", "comparison.json", "returns.png"


def compare(variants: Sequence[Variant], out: Path | None) -> dict[str, Any]:
    """Runs that `out` already holds are kept, or resumed."""
    folder = _folder(out, variants[0].configs[0].run.name)
    places = [
        [folder / f"{index}-{_slug(variant.label)}" / f"seed-{cfg.seed}" for cfg in variant.configs]
        for index, variant in enumerate(variants, 1)
    ]
    for variant, run_dirs in zip(variants, places, strict=True):
        for cfg, run_dir in zip(variant.configs, run_dirs, strict=True):
            _check_is_same_run(cfg, run_dir)
    results: list[list[dict[str, Any]]] = [[] for _ in variants]
    for turn in range(len(places[0])):  # a seed at a time, so that a value that cannot run shows early
        for variant, run_dirs, own in zip(variants, places, results, strict=True):
            log.info(f"{variant.label}, seed {variant.configs[turn].seed}")
            own.append(_result(variant.configs[turn], run_dirs[turn]))
    plot_returns({each.label: dirs for each, dirs in zip(variants, places, strict=True)}, folder / _PLOT_FILE)
    rows = [_summary(variant.label, own) for variant, own in zip(variants, results, strict=True)]
    summary = {"variants": rows, "plot": str(folder / _PLOT_FILE), "folder": str(folder)}
    write_whole(folder / _SUMMARY_FILE, json.dumps(summary, indent=1).encode())
    return summary


def _folder(out: Path | None, name: str) -> Path:
    try:
        folder = (out or new_folder(f"compare-{name}")).resolve()
        if folder.exists() and any(folder.iterdir()) and not (folder / _SUMMARY_FILE).exists():
            raise ConfigError(f"{out} holds files, and is not a comparison. Choose a new or empty folder.")
        folder.mkdir(parents=True, exist_ok=True)
        if not (folder / _SUMMARY_FILE).exists():
            write_whole(folder / _SUMMARY_FILE, b"{}")
    except OSError as error:
        raise ConfigError(f"Cannot make the comparison's folder: {error}. Choose another.") from None
    log.info(f"If this is stopped, give the same command with --out {folder} to go on.")
    return folder


def _slug(label: str) -> str:
    values = "-".join(re.split(r"(?:^| )[\w.]+=", label))
    return re.sub(r"[^A-Za-z0-9.]+", "-", values)[:60].strip("-.")


def _check_is_same_run(cfg: Any, run_dir: Path) -> None:
    if (run_dir / CONFIG_FILE).exists() and (run_dir / CONFIG_FILE).read_bytes() != to_yaml(cfg).encode():
        raise ConfigError(f"{run_dir} was trained with other settings. Give the command as it was, or another --out.")


def _result(cfg: Any, run_dir: Path) -> dict[str, Any]:
    """A run that diverges is a finding, so the others go on."""
    if (run_dir / _RESULT_FILE).exists():
        return {**json.loads((run_dir / _RESULT_FILE).read_bytes()), "run_dir": str(run_dir)}
    out, resume = (None, run_dir) if (run_dir / CONFIG_FILE).exists() else (run_dir, None)
    try:
        result = {"seed": cfg.seed, **asdict(training.run(cfg, out, resume, progress=True)[0])}
    except NonFiniteError as error:
        log.warning(str(error))
        result = {"seed": cfg.seed, "error": str(error), "run_dir": str(run_dir)}
    write_whole(run_dir / _RESULT_FILE, json.dumps(result).encode())
    return result


def _summary(label: str, runs: list[dict[str, Any]]) -> dict[str, Any]:
    """The mean of the runs that happened to finish would flatter, so one failure leaves none."""
    returns = [] if any("error" in run for run in runs) else [run["eval_return"] for run in runs]
    mean, deviation = fmean(returns) if returns else None, stdev(returns) if len(returns) > 1 else None
    return {"label": label, "mean_return": mean, "return_std": deviation, "runs": runs}
