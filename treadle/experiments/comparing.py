"""`treadle compare`: training each variant on each seed, in a folder where the work can be taken up again."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from engine.checkpoint.run_folder import CONFIG_FILE, lock_run_folder
from engine.config.documents import for_pickling, to_easydict
from engine.errors import ConfigError, TreadleError
from engine.files import write_whole
from engine.notices import log
from treadle.assembly.pipeline import wired
from treadle.config.load import changed
from treadle.experiments import plots, tables
from treadle.experiments.groups import Study
from treadle.experiments.jobs import share
from treadle.experiments.scores import final_scores, mean_and_deviation
from treadle.experiments.trials import Outcome, Train, check_is_same_run, finished, open_folder, other_setting
from treadle.experiments.variants import Variant
from treadle.outputs import FIGURES, TABLES

_SUMMARY_FILE, _CLAIMS = "comparison.json", ".claims"


@dataclass
class _Run:
    label: str
    settings: Mapping[str, object]
    folder: Path


@dataclass
class _Queue:
    runs: list[_Run]
    claims: Path

    def work(self, train: Train) -> None:
        """The system drops a claim when its process ends, in whatever way."""
        for index, run in enumerate(self.runs):
            with suppress(Timeout), FileLock(self.claims / str(index), timeout=0):
                if finished(run.folder) is None:
                    log.info(title := f"[{index + 1}/{len(self.runs)}] {run.label}")
                    outcome = train(to_easydict(run.settings), run.folder, None)
                    log.info(f"{title}: {_in_brief(outcome)}")


def compare(variants: Sequence[Variant], out: Path | None, jobs: int | None = None) -> dict[str, Any]:
    """Runs that `out` already holds are kept, or resumed."""
    for variant in variants:
        _check_pipeline(variant)
    names = "-".join(dict.fromkeys(variant.configs[0].run.name for variant in variants))
    folder = open_folder(out, f"compare-{names[:60]}", "comparison", _SUMMARY_FILE)
    runs = [_runs_of(variant, _place(variant, index, folder)) for index, variant in enumerate(variants, 1)]
    with ExitStack() as stack:
        lock_run_folder(folder, stack.callback)
        (folder / _CLAIMS).mkdir(exist_ok=True)
        # A seed at a time, so that a value that cannot run shows early.
        queue = _Queue([run for turn in zip(*runs, strict=True) for run in turn], folder / _CLAIMS)
        if left := sum(finished(run.folder) is None for run in queue.runs):
            share(queue.work, folder, left, jobs, variants[0].cluster, progress=True)
        return _report(variants, runs, folder)


def _in_brief(outcome: Outcome) -> str:
    if "error" in outcome:
        return "failed"
    return ", ".join([f"return {outcome['eval_return']:.4g}", *outcome["findings"]])


def study_in(summary: Mapping[str, Any]) -> Study:
    """The run folders of a comparison, by environment and method."""
    study: Study = {}
    for row in summary["variants"]:
        study.setdefault(row["env"], {})[row["method"]] = [Path(run["run_dir"]) for run in row["runs"]]
    return study


def _check_pipeline(variant: Variant) -> None:
    """An algorithm that does not fit the last environment should not wait for its turn to say so."""
    cfg = variant.configs[0]
    try:
        wired(changed(cfg, {"run.device": "cpu"}) if variant.cluster else cfg)  # the GPUs may all be elsewhere
    except TreadleError as error:
        raise ConfigError(f"With {variant.label}: {error}") from None


def _place(variant: Variant, index: int, folder: Path) -> Path:
    """A later command may add values, which moves a variant in the list. Its runs stay where they are."""
    cfg, slug = variant.configs[0], _slug(variant.label)
    for first in sorted(folder.glob(f"*-{slug}/seed-{cfg.seed}/{CONFIG_FILE}")):
        if other_setting(cfg, first.parent) is None:
            return first.parents[1]
    return folder / f"{index}-{slug}"


def _runs_of(variant: Variant, folder: Path) -> list[_Run]:
    runs = [
        _Run(f"{variant.label}, seed {cfg.seed}", for_pickling(cfg), folder / f"seed-{cfg.seed}")
        for cfg in variant.configs
    ]
    for cfg, run in zip(variant.configs, runs, strict=True):
        check_is_same_run(cfg, run.folder)
    return runs


def _slug(label: str) -> str:
    values = "-".join(re.split(r"(?:^| )[\w.]+=", label))
    return re.sub(r"[^A-Za-z0-9.]+", "-", values)[:60].strip("-.")


def _report(variants: Sequence[Variant], runs: Sequence[Sequence[_Run]], folder: Path) -> dict[str, Any]:
    outcomes = [[outcome for run in own if (outcome := finished(run.folder))] for own in runs]
    rows = [_summary(variant, own) for variant, own in zip(variants, outcomes, strict=True)]
    summary = {"variants": rows, "plot": str(folder / "returns.png"), "folder": str(folder)}
    study = study_in(summary)
    plots.draw(study, [folder / f"returns{suffix}" for suffix in FIGURES])
    table = tables.of_scores(final_scores(study))
    for suffix in TABLES:
        tables.write(table, folder / f"returns{suffix}")
    write_whole(folder / _SUMMARY_FILE, json.dumps(summary, indent=1).encode())
    return summary


def _summary(variant: Variant, runs: list[Outcome]) -> dict[str, Any]:
    mean, deviation = mean_and_deviation([None if "error" in run else run["eval_return"] for run in runs])
    names = {"label": variant.label, "method": variant.method, "env": variant.env}
    return {**names, "mean_return": mean, "return_std": deviation, "runs": runs}
