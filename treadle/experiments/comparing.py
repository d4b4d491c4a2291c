"""`treadle compare`: training each variant on each seed, in a folder where the work can be taken up again."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from engine.errors import ConfigError, TreadleError
from engine.files import write_whole
from engine.notices import log
from treadle.assembly.pipeline import wired
from treadle.experiments.curves import curves
from treadle.experiments.plots import draw
from treadle.experiments.trials import check_is_same_run, open_folder, result_of, runs_belong_to
from treadle.experiments.variants import Variant

_SUMMARY_FILE, _PLOT_FILE = "comparison.json", "returns.png"


def compare(variants: Sequence[Variant], out: Path | None) -> dict[str, Any]:
    """Runs that `out` already holds are kept, or resumed."""
    for variant in variants:
        _check_own_pipeline(variant)
    folder = open_folder(out, f"compare-{variants[0].configs[0].run.name}", "comparison", _SUMMARY_FILE)
    places = [
        [folder / f"{index}-{_slug(variant.label)}" / f"seed-{cfg.seed}" for cfg in variant.configs]
        for index, variant in enumerate(variants, 1)
    ]
    for variant, run_dirs in zip(variants, places, strict=True):
        for cfg, run_dir in zip(variant.configs, run_dirs, strict=True):
            check_is_same_run(cfg, run_dir)
    results: list[list[dict[str, Any]]] = [[] for _ in variants]
    for turn in range(len(places[0])):  # a seed at a time, so that a value that cannot run shows early
        for variant, run_dirs, own in zip(variants, places, results, strict=True):
            log.info(f"{variant.label}, seed {variant.configs[turn].seed}")
            with runs_belong_to(folder):
                own.append(result_of(variant.configs[turn], run_dirs[turn]))
    draw(curves({each.label: dirs for each, dirs in zip(variants, places, strict=True)}), folder / _PLOT_FILE)
    rows = [_summary(variant.label, own) for variant, own in zip(variants, results, strict=True)]
    summary = {"variants": rows, "plot": str(folder / _PLOT_FILE), "folder": str(folder)}
    write_whole(folder / _SUMMARY_FILE, json.dumps(summary, indent=1).encode())
    return summary


def _check_own_pipeline(variant: Variant) -> None:
    cfg = variant.configs[0]
    if cfg.get("stages") or cfg.get("recipe"):
        try:
            wired(cfg)
        except TreadleError as error:
            raise ConfigError(f"With {variant.label}: {error}") from None


def _slug(label: str) -> str:
    values = "-".join(re.split(r"(?:^| )[\w.]+=", label))
    return re.sub(r"[^A-Za-z0-9.]+", "-", values)[:60].strip("-.")


def _summary(label: str, runs: list[dict[str, Any]]) -> dict[str, Any]:
    """The mean of the runs that happened to finish would flatter, so one failure leaves none."""
    returns = [] if any("error" in run for run in runs) else [run["eval_return"] for run in runs]
    mean, deviation = fmean(returns) if returns else None, stdev(returns) if len(returns) > 1 else None
    return {"label": label, "mean_return": mean, "return_std": deviation, "runs": runs}
