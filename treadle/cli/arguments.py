"""What several commands share: their arguments, and how they print a result."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

PRESET_HELP = "A name from `treadle list`, or a YAML file."
Preset = Annotated[str, typer.Argument(metavar="PRESET_OR_FILE", help=PRESET_HELP)]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings to change, such as seed=1.")
]
Out = Annotated[Path | None, typer.Option(help="The run folder. By default, a new one in runs/.")]
Resume = Annotated[Path | None, typer.Option(metavar="DIR", help="Go on from a run folder or one of its checkpoints.")]
Trust = Annotated[bool, typer.Option("--trust", help="Let the saved config name any function, or code beside it.")]
Best = Annotated[bool, typer.Option("--best", help="The weights that evaluated best, not the latest.")]
Env = Annotated[str | None, typer.Option(metavar="ID", help="The environment. By default, the run's env.id.")]
RunDir = Annotated[Path, typer.Argument(metavar="DIR", help="A run folder, or one of its checkpoints.")]
Seed = Annotated[int | None, typer.Option(min=0, help="Seeds the episodes. By default, the run's seed.")]
Folder = Annotated[Path | None, typer.Option(help="The folder, new or to go on in. By default, one in runs/.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as one line of JSON.")]


def report(result: Mapping[str, object], as_json: bool) -> None:
    if as_json:
        print(json.dumps(result))
        return
    for name, value in result.items():
        if value is not None:
            print(f"{name:15} {round(value, 3) if isinstance(value, float) else value}")
