"""The `treadle` command. Each command imports what it needs as it runs, so that help and mistakes show at once."""

import json
import logging
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from engine.config.imports import loading_for_good
from engine.data.memory import is_lack_of_memory
from engine.errors import TreadleError, WorkerError
from engine.notices import CurrentStderr
from treadle.cli import importing, studies
from treadle.cli.arguments import (
    PRESET_HELP,
    AsJson,
    Best,
    Env,
    Out,
    Overrides,
    Preset,
    Resume,
    RunDir,
    Seed,
    Trust,
    report,
)
from treadle.outputs import check_format

app = typer.Typer(
    help="Train reinforcement-learning agents with a pipeline of small middleware.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(version("treadle"))
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


@app.command()
def train(
    preset: Annotated[str | None, typer.Argument(metavar="[PRESET_OR_FILE]", help=PRESET_HELP)] = None,
    overrides: Overrides = None,
    out: Out = None,
    resume: Resume = None,
    trust: Trust = False,
    as_json: AsJson = False,
) -> None:
    """Train an agent, or go on with a run."""
    from treadle.config.load import config_to_train, is_offline

    with config_to_train(preset, overrides or (), {}, resume, trust) as cfg:
        with loading_for_good():
            from treadle import training
            from treadle.cli import display

        result, task = training.run(cfg, out, resume, progress=True)
    console = display.plain_console(stderr=True)
    if not console.options.ascii_only:
        console.print(display.learning_curve(Path(result.run_dir), console.width, is_offline(cfg)), soft_wrap=True)
    console.print(display.timing_table(task.pipeline))
    if task.router.is_active:
        console.print(display.roles_table(task.coordinator))
    report(asdict(result) | ({} if as_json else {"findings": None}), as_json)  # they were warnings already


@app.command()
def run(
    script: Annotated[Path, typer.Argument(metavar="SCRIPT", help="A Python file with a main().")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[-- ARGUMENT...]", help="For the script.")] = None,
    collectors: Annotated[int | None, typer.Option(help="Processes that collect.")] = None,
    evaluators: Annotated[int | None, typer.Option(help="1 gives evaluation a process of its own.")] = None,
    learners: Annotated[int | None, typer.Option(help="Processes that share each update.")] = None,
    cluster: Annotated[str | None, typer.Option(metavar="ADDRESS", help="A Ray cluster, auto or local.")] = None,
    out: Out = None,
    resume: Resume = None,
) -> None:
    """Run a script's main() as learners and collectors. Unset options come from its config."""
    from treadle import launching

    roles: dict[str, Any] = {"collectors": collectors, "evaluators": evaluators, "learners": learners}
    launching.run(script, *arguments or (), **roles, cluster=cluster, out=out, resume=resume)


@app.command("eval")
def evaluate(
    run_dir: RunDir,
    episodes: Annotated[int | None, typer.Option(min=1, help="By default, the run's eval.episodes.")] = None,
    seed: Seed = None,
    best: Best = False,
    env: Env = None,
    trust: Trust = False,
    as_json: AsJson = False,
) -> None:
    """Measure a trained agent's return."""
    with loading_for_good():
        from treadle.inference.saved import evaluate_run

    report(evaluate_run(run_dir, episodes, seed, best, trust, env), as_json)


@app.command()
def collect(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders, or checkpoints of theirs.")],
    episodes: Annotated[int, typer.Option(min=1, help="For each RUN, and each --random.")],
    out: Annotated[Path | None, typer.Option(help="The dataset's folder. By default, among Minari's own.")] = None,
    dataset_id: Annotated[str | None, typer.Option("--id", metavar="ID", help="Its Minari id, as NAME-v0.")] = None,
    seed: Annotated[int, typer.Option(min=0, help="Seeds the episodes and the actions.")] = 0,
    sample: Annotated[bool, typer.Option("--sample", help="Explore as in training, not the best action.")] = False,
    random: Annotated[
        list[float] | None, typer.Option(metavar="SHARE", help="The share of random actions. May be given again.")
    ] = None,
    best: Best = False,
    env: Env = None,
    trust: Trust = False,
    as_json: AsJson = False,
) -> None:
    """Record trained agents' episodes as a Minari dataset."""
    with loading_for_good():
        from treadle.cli import collecting

    where: dict[str, Any] = {"out": out, "dataset_id": dataset_id, "best": best, "env": env, "trust": trust}
    result = collecting.collect(runs, episodes, seed=seed, sample=sample, random_shares=random or [0.0], **where)
    report(result, as_json)


for command in (studies.compare, studies.sweep, studies.plot):
    app.command()(command)
app.command("import")(importing.import_model)


@app.command()
def record(
    run_dir: RunDir,
    out: Annotated[Path | None, typer.Option(help="A .gif or .mp4. By default, agent.gif in the run folder.")] = None,
    episodes: Annotated[int, typer.Option(min=1)] = 1,
    steps: Annotated[int, typer.Option(min=1, help="The recording stops after this many.")] = 1_000,
    seed: Seed = None,
    best: Best = False,
    env: Env = None,
    trust: Trust = False,
    as_json: AsJson = False,
) -> None:
    """Film a trained agent. It needs no display."""
    check_format(out, (".gif", ".mp4"))
    with loading_for_good():
        from treadle.cli import video

    report(video.record(run_dir, out, episodes, steps, seed, best, trust, env), as_json)


@app.command()
def export(
    run_dir: RunDir,
    out: Annotated[Path | None, typer.Option(help="A .onnx. By default, one in the run folder.")] = None,
    agent: Annotated[str | None, typer.Option(metavar="NAME", help="Which one, in a run of several.")] = None,
    best: Best = False,
    trust: Trust = False,
    as_json: AsJson = False,
) -> None:
    """Write a trained agent as ONNX, from raw observations to the environment's actions."""
    check_format(out, (".onnx",))
    with loading_for_good():
        from treadle.inference import exporting

    report(exporting.export(run_dir, out, agent, best, trust), as_json)


@app.command()
def check(preset: Preset, overrides: Overrides = None, trust: Trust = False, as_json: AsJson = False) -> None:
    """Try a config's parts in short runs: wiring, saving, exact resume, two roles, and compiled against eager."""
    from treadle.config.load import config_to_train

    with config_to_train(preset, overrides or (), {}, None, trust) as cfg:
        with loading_for_good():
            from treadle.testing.examination import examine

        findings = []
        for finding in examine(cfg):
            findings.append(finding)
            print(finding, file=sys.stderr if as_json else sys.stdout, flush=True)
    if as_json:
        print(json.dumps({each.name: {"holds": each.holds, "detail": each.detail} for each in findings}))
    if any(finding.holds is False for finding in findings):
        raise typer.Exit(1)


@app.command()
def new(folder: Annotated[Path, typer.Argument(metavar="NAME", help="The project's folder.")]) -> None:
    """Start a project: a config, a module with a stage and a reward model, their tests, and a pipeline script."""
    from engine.shell import quoted
    from treadle.starter import write_project

    paths = write_project(folder)
    place = f"./{folder.as_posix()}" if str(folder).startswith("-") else folder  # or it reads as an option
    print(f"Wrote {', '.join(path.name for path in paths)} in {folder}. Next:\n")
    print(f"  cd {quoted(place)}\n  treadle check config.yaml\n  treadle train config.yaml")


@app.command("list")
def list_parts(
    kind: Annotated[
        str | None,
        typer.Argument(
            metavar="[KIND]", help="stages, recipes, policies, encoders, reward_models, loggers or presets."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show the presets and what installed packages add, or every name of one kind."""
    from treadle.cli import listing

    print(json.dumps(list(listing.names(kind or "presets"))) if as_json else listing.text(kind))


@app.command()
def explain(
    preset: Preset,
    overrides: Overrides = None,
    show_config: Annotated[bool, typer.Option("--config", help="Print every setting in place of the stages.")] = False,
    trust: Trust = False,
) -> None:
    """Draw a preset's stages, with their roles and fields."""
    from engine.config.documents import to_yaml
    from treadle.config.load import load_config, repeating

    with repeating(preset, trust):
        cfg = load_config(preset, *overrides or ())
        if show_config:
            print(to_yaml(cfg), end="")
            return

        with loading_for_good():
            from engine import task
            from treadle.assembly.pipeline import check_wiring, use_recipe
            from treadle.cli import display

        with task.start(cfg) as explained:
            policy = use_recipe(cfg)
            check_wiring(cfg, explained)
    console = display.plain_console()
    console.print(f"{cfg.run.name}: {type(policy).__name__} {display.scope(cfg)}")
    console.print(display.pipeline_diagram(explained.pipeline))
    for line in display.parts_of(cfg):
        console.print(line, soft_wrap=True)


def main() -> None:
    log = logging.getLogger("treadle")
    log.addHandler(CurrentStderr())
    log.setLevel(logging.INFO)
    log.propagate = False
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        app(prog_name="treadle")
    except (TreadleError, WorkerError) as error:
        print(f"Error: {error}", file=sys.stderr)
        raise SystemExit(2 if isinstance(error, TreadleError) else 1) from None
    except (MemoryError, RuntimeError) as error:
        if not is_lack_of_memory(error):
            raise
        reason = str(error).partition("\n")[0] or "Python got no more"
        advice = "Lower the size of the network, the batch, replay or the environments."
        print(f"Error: Out of memory ({reason}). {advice}", file=sys.stderr)
        raise SystemExit(2) from None
