"""`treadle import`. It imports what it needs as it runs, so that help and mistakes show at once."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from engine.config.imports import loading_for_good
from engine.errors import ConfigError
from engine.shell import quoted


def import_model(
    source: Annotated[
        Path, typer.Argument(metavar="MODEL_OR_FILE", help="A Stable-Baselines3 .zip, or an RL Zoo .yml.")
    ],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="env.id=ID [KEY=VALUE]...", help="The environment, and other settings."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="A new run folder or YAML file. By default, one in runs/, or here for a file.")
    ] = None,
    vecnormalize: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The model's VecNormalize statistics, as .npz or .json.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as one line of JSON.")] = False,
) -> None:
    """Turn a Stable-Baselines3 model into a run folder, or an RL Zoo block into a config."""
    if source.suffix.lower() in (".yml", ".yaml"):
        if vecnormalize is not None:
            raise ConfigError("--vecnormalize goes with a model's .zip. A config has no statistics, so take it out.")
        from treadle.importing.zoo import import_block

        path, report = import_block(source, overrides or (), out)
        made, commands = "config", [f"train {quoted(str(path))}"]
    else:
        with loading_for_good():
            from treadle.importing.model import import_archive

        path, report = import_archive(source, overrides or (), out, vecnormalize)
        made, commands = "run_dir", [f"eval {quoted(str(path))}", f"train --resume {quoted(str(path))}"]
    for warning in report.warnings:
        print(f"Warning: {warning}", file=sys.stderr)
    if as_json:
        print(json.dumps({made: str(path), **vars(report)}))
        return
    print(*report.lines(), f"Wrote {path}. Next:", *(f"  treadle {command}" for command in commands), sep="\n")
