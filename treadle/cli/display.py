"""What the command line draws: pipelines, tables and learning curves. Users' text is never read as markup."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table

from treadle.config.load import is_offline
from treadle.config.typed import Config
from treadle.experiments import tables
from treadle.experiments.curves import curve, curves
from treadle.experiments.groups import Study
from treadle.experiments.labels import number, plus_minus, printable, title_of
from treadle.experiments.text_plots import as_text, panel

if TYPE_CHECKING:  # `treadle plot` needs no torch
    from engine.runner.pipeline import Pipeline

_ONLINE_CURVE = ("collect/return", "Return of training episodes", "steps")
_OFFLINE_CURVE = ("train/loss", "Loss", "updates")


def plain_console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def scope(cfg: Config) -> str:
    """What a config trains on, and for how long."""
    if not is_offline(cfg):
        return f"on {cfg.env.id}, for {cfg.run.env_steps:,} steps"
    evaluation = "not evaluated" if cfg.env.id is None else f"evaluated on {cfg.env.id}"
    return f"on {cfg.data.source or 'data.source'}, for {cfg.run.env_steps:,} updates, {evaluation}"


def parts_of(cfg: Config) -> list[str]:
    """A line for the config's recipe, and for each of its stages."""
    parts = {"recipe": cfg.get("recipe"), **{f"stages.{name}": each for name, each in cfg.get("stages", {}).items()}}
    return [
        f"{key} is {part['type']}({', '.join(f'{name}={value!r}' for name, value in dict.items(part['kwargs']))})"
        for key, part in parts.items()
        if part
    ]


def pipeline_diagram(pipeline: "Pipeline") -> Table:
    table = Table("stage", "role", "reads", "writes", box=box.SIMPLE_HEAD)
    for column in table.columns:
        column.overflow = "fold"
    table.columns[0].no_wrap = True
    slots = list(pipeline.walk())
    for index, (depth, slot) in enumerate(slots):
        corner = "┌▶" if index == 0 else "└─" if index == len(slots) - 1 else "│ "
        closes_loop = index + 1 == len(slots) or slots[index + 1][0] < depth
        branch = "" if depth == 0 else "  " * (depth - 1) + ("└ " if closes_loop else "├ ")
        name = f"{corner} {branch}{slot.name}{' ↻' if slot.inner else ''}"
        table.add_row(name, ", ".join(sorted(slot.roles)) or "all", ", ".join(slot.reads), ", ".join(slot.writes))
    return table


def timing_table(pipeline: "Pipeline") -> Table:
    table = Table("stage", box=box.SIMPLE_HEAD)
    for heading in ("calls", "seconds", "share", "µs a call"):
        table.add_column(heading, justify="right")
    totals: dict[Any, float] = defaultdict(float)  # by process: None for this one, else its role
    for slot in pipeline.slots:
        totals[None if slot.active else slot.roles] += slot.seconds
    for depth, slot in pipeline.walk():
        if slot.calls:
            total = totals[None if slot.active else slot.roles] or slot.seconds
            name = slot.name if slot.active else f"{slot.name} (in each {' or '.join(sorted(slot.roles))})"
            figures = (f"{slot.seconds:.2f}", f"{slot.seconds / total:.0%}", f"{slot.seconds / slot.calls * 1e6:,.0f}")
            table.add_row("  " * depth + name, f"{slot.calls:,}", *figures)
    return table


def roles_table(driver: Any) -> Table:
    table = Table("process", box=box.SIMPLE_HEAD)
    for heading in ("steps", "steps/s", "updates/s", "waiting", "restarts"):
        table.add_column(heading, justify="right")
    for name, (activity, restarts) in driver.activity().items():
        rates = defaultdict(float, activity.rates())
        updates = f"{rates['updates_per_second']:,.0f}" if activity.updates else ""
        figures = (f"{activity.steps:,}", f"{rates['steps_per_second']:,.0f}", updates, f"{rates['waiting']:.0%}")
        table.add_row(name, *figures, str(restarts))
    return table


def comparison_table(variants: list[dict[str, Any]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD)
    for heading in ("variant", "true return", "by seed", "seconds a run"):
        table.add_column(heading, justify="left" if heading == "variant" else "right", overflow="fold")
    for variant in variants:
        mean, deviation, runs = variant["mean_return"], variant["return_std"], variant["runs"]
        figure = "failed" if mean is None else plus_minus(mean, deviation)
        returns = ", ".join("failed" if "error" in run else number(run["eval_return"]) for run in runs)
        seconds = "" if mean is None else f"{fmean(run['train_seconds'] for run in runs):.1f}"
        table.add_row(printable(variant["label"]), figure, returns, seconds)
    return table


def results_table(results: tables.Table) -> Table:
    table = Table(*map(printable, results.rows[0]), box=box.SIMPLE_HEAD, caption=results.note, caption_justify="left")
    for column in table.columns:
        column.overflow = "fold"
    for row in results.rows[1:]:
        table.add_row(*map(printable, row))
    return table


def study_curves(study: Study, metrics: Sequence[str], width: int) -> str:
    """Each environment has its own scales. The first of the `metrics` needs no heading."""
    sections = []
    for env, groups in study.items():
        sections += [f"\n{printable(env)}:"] if len(study) > 1 else []
        for metric in metrics:
            heading = "" if metric == metrics[0] else f"\n{title_of(metric)}:"
            sections.append(heading + as_text(curves(groups, metric), width))
    return "\n".join(sections)


def trials_table(trials: list[dict[str, Any]]) -> Table:
    table = Table("trial", "true return", "settings", box=box.SIMPLE_HEAD)
    table.columns[2].overflow = "fold"
    for trial in trials:
        mean = trial["mean_return"]
        table.add_row(trial["name"], trial["state"] if mean is None else number(mean), printable(trial["label"]))
    return table


def learning_curve(run_dir: Path, width: int, offline: bool = False) -> str:
    """The return of training episodes against steps, or offline the loss; empty with too few points for a line."""
    name, title, unit = _OFFLINE_CURVE if offline else _ONLINE_CURVE
    found = curve([run_dir], name)
    return "" if found is None or len(found.steps) < 2 else panel(title, found.steps, found.middle, width, unit=unit)
