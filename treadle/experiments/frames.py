"""Run folders as one data frame."""

from os import PathLike
from pathlib import Path

import pandas as pd

from engine.errors import ConfigError
from treadle.experiments.configs import settings_of
from treadle.experiments.groups import find_runs, grouped
from treadle.experiments.metrics import rows


def read_runs(*folders: str | PathLike[str]) -> pd.DataFrame:
    """Every row of the `metrics.jsonl` of these run folders, and of the runs inside other folders.

    Before the metrics come the columns `env`, `method`, `seed` and `run_dir`, and one for each setting that differs
    between the runs, under its dotted key. `method` is the run's label in `treadle plot`. A metric that a row does not
    have is NaN: `frame.dropna(subset="final/return")` leaves one row for each finished run.
    """
    if not folders:
        raise ConfigError("read_runs needs a run folder, or a folder that holds some.")
    study = grouped(find_runs([Path(folder) for folder in folders]))
    runs = [(env, method, run_dir) for env in study for method, group in study[env].items() for run_dir in group]
    settings = list(settings_of([run_dir for *_, run_dir in runs]).values())
    keys = dict.fromkeys(key for each in settings for key in each if key not in ("seed", "env.id"))
    varied = [key for key in keys if any(each.get(key) != settings[0].get(key) for each in settings)]
    frames = []
    for (env, method, run_dir), own in zip(runs, settings, strict=True):
        metrics = pd.DataFrame(rows(run_dir))
        names = {"env": env, "method": method, "seed": own.get("seed"), "run_dir": str(run_dir)}
        names |= {key: _groupable(own.get(key)) for key in varied}
        frames.append(pd.concat([pd.DataFrame([names] * len(metrics), columns=list(names)), metrics], axis=1))
    return pd.concat([frame for frame in frames if len(frame)] or frames, ignore_index=True)


def _groupable(value: object) -> object:
    """pandas cannot group by a list."""
    return str(value) if isinstance(value, list | dict) else value
