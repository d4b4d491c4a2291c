"""The commands that work on many runs: `compare`, `sweep` and `plot`."""

from collections.abc import Sequence
from pathlib import Path
from shutil import get_terminal_size
from typing import TYPE_CHECKING, Annotated

import typer

from engine.config.imports import loading_for_good
from engine.errors import ConfigError
from treadle.cli.arguments import AsJson, Folder, Preset, report
from treadle.outputs import FIGURES, TABLES, check_format

if TYPE_CHECKING:
    from treadle.experiments.groups import Study
    from treadle.experiments.scores import Scales
    from treadle.experiments.tables import Table

Jobs = Annotated[
    int | None, typer.Option(min=1, max=256, help="Runs at a time. By default one, or what run.cluster has room for.")
]
Aggregate = Annotated[bool, typer.Option("--aggregate", help="Pool the normalised scores of all environments.")]
Reference = Annotated[
    Path | None, typer.Option(metavar="FILE", help="For --aggregate: lines of `ID: [LOW, HIGH]`, to count as 0 and 1.")
]


def compare(
    presets: Annotated[
        str, typer.Argument(metavar="PRESET_OR_FILE[,...]", help="Names from `treadle list`, or YAML files.")
    ],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=A,B]... [KEY=VALUE]...", help="The values to compare.")
    ] = None,
    seeds: Annotated[int, typer.Option(min=1, help="Runs of each combination.")] = 3,
    jobs: Jobs = None,
    aggregate: Aggregate = False,
    reference: Reference = None,
    out: Folder = None,
    as_json: AsJson = False,
) -> None:
    """Train several presets, or values of a key, on the same seeds, for a table and a figure of true return."""
    from treadle.experiments.variants import check_share_environments, variants_of

    variants = variants_of(presets, overrides or (), seeds)
    scales = _scales(reference, aggregate, [variant.env for variant in variants])
    if aggregate:
        check_share_environments(variants)
    with loading_for_good():
        from treadle.cli import display
        from treadle.experiments import comparing

    summary = comparing.compare(variants, out, jobs)
    console = display.plain_console(stderr=as_json)
    console.print(display.comparison_table(summary["variants"]))
    folder, has_failed = Path(summary["folder"]), any(each["mean_return"] is None for each in summary["variants"])
    if (has_failed or not aggregate) and any(folder.glob("aggregate.*")):
        console.print("The folder's aggregate files are from an earlier command, and may be of other runs.")
    if aggregate and has_failed:
        console.print("There is no aggregate, since a run failed.")
    elif aggregate:
        paths = [folder / f"aggregate{suffix}" for suffix in (*FIGURES, *TABLES)]
        table = _aggregated(comparing.study_in(summary), "eval/return", scales, paths)
        console.print(display.results_table(table))
        summary["aggregate"] = table.records
    report(summary if as_json else {"plot": summary["plot"], "folder": folder}, as_json)
    if has_failed:
        raise typer.Exit(1)


def sweep(
    preset: Preset,
    overrides: Annotated[
        list[str], typer.Argument(metavar="KEY=LOW..HIGH[:log]|KEY=A,B... [KEY=VALUE]...", help="What to search.")
    ],
    trials: Annotated[int, typer.Option(min=1, help="In all, with those that the folder holds.")] = 20,
    seeds: Annotated[int, typer.Option(min=1, max=100, help="Runs in each trial.")] = 1,
    jobs: Jobs = None,
    prune: Annotated[bool, typer.Option(help="End a trial early if it falls below the median.")] = True,
    out: Folder = None,
    as_json: AsJson = False,
) -> None:
    """Search for the settings with the best true return, and write them as a config."""
    from engine.extras import import_extra
    from treadle.experiments.search_space import search_space

    space = search_space(preset, overrides)
    import_extra("optuna", "treadle sweep", "sweep")
    with loading_for_good():
        from treadle.cli import display
        from treadle.experiments import sweeping

    summary = sweeping.sweep(space, out, trials, seeds, jobs, prune)
    display.plain_console(stderr=as_json).print(display.trials_table(summary["trials"][:10]))
    report(summary if as_json else {"best_config": summary["best_config"]}, as_json)
    if summary["best_config"] is None:
        raise typer.Exit(1)


def plot(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders, or folders that hold some.")],
    metric: Annotated[str, typer.Option(help="A name in metrics.jsonl.")] = "eval/return",
    aggregate: Aggregate = False,
    reference: Reference = None,
    out: Annotated[
        Path | None,
        typer.Option(help="A .png, .svg or .pdf, or for the table a .md, .csv or .tex. By default, a .png in RUN."),
    ] = None,
    terminal: Annotated[bool, typer.Option("--terminal", help="Draw here, and only with --out in a file.")] = False,
) -> None:
    """Draw learning curves, with a panel for each environment and a colour for each method."""
    from treadle.cli import display
    from treadle.experiments import configs, groups, metrics, scores, tables

    check_format(out, (*FIGURES, *TABLES))
    run_dirs = groups.find_runs(runs)
    if not any(metrics.series(run_dir, metric) for run_dir in run_dirs):
        raise metrics.unknown_metric(run_dirs, metric)
    study = groups.grouped(run_dirs)
    settings = configs.settings_of(run_dirs)
    configs.warn_of_unequal_lengths(
        {env: {name: settings[each[0]].get("run.env_steps") for name, each in study[env].items()} for env in study}
    )
    scales = _scales(reference, aggregate, list(study))
    paths = [out or runs[0] / ("scores.png" if aggregate else "curves.png")] if out or not terminal else []
    shown = [metric, *(metrics.learned_returns(run_dirs) if metric == metrics.RETURN else ())]
    if aggregate:
        display.plain_console().print(display.results_table(_aggregated(study, metric, scales, paths)))
    else:
        if terminal:
            print(display.study_curves(study, shown, get_terminal_size().columns))
        if out and out.suffix.lower() in TABLES:
            tables.write(tables.of_scores(scores.final_scores(study, metric), metric), out)
        elif paths:
            from treadle.experiments import plots

            plots.draw(study, paths, shown)
    for path in paths:
        report({"table" if path.suffix.lower() in TABLES else "plot": path}, as_json=False)


def _scales(reference: Path | None, aggregate: bool, envs: Sequence[str]) -> "Scales | None":
    from treadle.experiments.scores import read_scales

    if reference and not aggregate:
        raise ConfigError("--reference sets the scale of --aggregate. Add that, or leave it out.")
    return read_scales(reference, envs) if reference else None


def _aggregated(study: "Study", metric: str, scales: "Scales | None", paths: Sequence[Path]) -> "Table":
    from treadle.experiments import aggregate_plot, tables
    from treadle.experiments.aggregate import aggregate

    table = tables.of_aggregate(found := aggregate(study, metric, scales))
    if figures := [path for path in paths if path.suffix.lower() in FIGURES]:
        aggregate_plot.draw(found, figures)
    for path in paths:
        if path not in figures:
            tables.write(table, path)
    return table
