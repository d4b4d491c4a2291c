"""Pictures of runs."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from engine.runner.run_folder import METRICS_FILE

_COLOURS = matplotlib.rcParamsDefault["axes.prop_cycle"].by_key()["color"]
_DASHES = ("-", "--", ":", "-.")


def evaluations(run_dir: Path) -> dict[int, float]:
    """The true return at each step where it was measured."""
    rows = map(json.loads, (run_dir / METRICS_FILE).read_text(encoding="utf-8").splitlines())
    return {row["env_step"]: row[name] for row in rows for name in ("eval/return", "final/return") if name in row}


def curves(run_dirs: Sequence[Path]) -> tuple[np.ndarray, np.ndarray]:
    """Steps, and the [runs, steps] returns there. A run that stopped early keeps its last."""
    measured = [each for each in map(evaluations, run_dirs) if each]
    steps = np.unique([step for each in measured for step in each])
    return steps, np.array([np.interp(steps, list(each), list(each.values())) for each in measured])


def plot_returns(groups: Mapping[str, Sequence[Path]], path: Path) -> None:
    """For each group of runs, the mean as a line, and a band from the lowest to the highest."""
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}):  # labels are the user's text
        figure = Figure(figsize=(7, 4), dpi=120, layout="constrained")
        axes = figure.subplots()
        for index, (label, run_dirs) in enumerate(groups.items()):
            steps, returns = curves(run_dirs)
            colour, dashes = _COLOURS[index % len(_COLOURS)], _DASHES[index // len(_COLOURS) % len(_DASHES)]
            means = returns.mean(0) if len(steps) else []
            axes.plot(steps, means, dashes, color=colour, marker="o" if len(steps) == 1 else None, label=label)
            if len(steps):
                axes.fill_between(steps, returns.min(0), returns.max(0), color=colour, alpha=0.15, linewidth=0)
        axes.set(xlabel="Steps", ylabel="True return: mean and range over seeds", xlim=(0, None))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
        figure.savefig(path)
