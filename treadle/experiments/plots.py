"""The figure of learning curves: a panel for each environment, and a colour for each method."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from textwrap import fill

from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, MaxNLocator

from treadle.experiments.curves import Curve, curves
from treadle.experiments.figures import figure_in, look_of
from treadle.experiments.groups import Study, methods_in
from treadle.experiments.labels import counted, printable, title_of
from treadle.experiments.metrics import RETURN, has_ended

_NOTE = "Interquartile mean over seeds, with its 95% bootstrap interval"
_LEAST_WIDTH, _PANEL_WIDTH, _PANEL_HEIGHT = 7, 3.3, 2.8  # inches
_TITLE_LETTERS = 32


def draw(study: Study, paths: Sequence[Path], metrics: Sequence[str] = (RETURN,)) -> None:
    """Each of the `metrics` after the first gets a panel under it."""
    methods = methods_in(study)
    found = {env: [curves(groups, metric) for metric in metrics] for env, groups in study.items()}
    firsts = [each[0] for each in found.values()]
    legend = [
        counted(name, [_runs(each[name]) for each in firsts if name in each]) + _left(study, name) for name in methods
    ]
    columns = _columns(len(study))
    rows = -(-len(study) // columns) * len(metrics)
    size = (max(_PANEL_WIDTH * columns, _LEAST_WIDTH), _PANEL_HEIGHT * rows + 0.5)
    with figure_in(paths, size, _NOTE, legend) as figure:
        grid = figure.add_gridspec(rows, columns)
        for index, (env, panels) in enumerate(found.items()):
            (row, column), stack = divmod(index, columns), list[Axes]()
            for depth, (metric, drawn) in enumerate(zip(metrics, panels, strict=True)):
                place = grid[row * len(metrics) + depth, column]
                stack.append(figure.add_subplot(place, sharex=stack[0] if stack else None))
                _panel(stack[-1], drawn, methods)
                stack[-1].set_ylabel("" if column else title_of(metric))
            stack[0].set_title(fill(printable(env), _TITLE_LETTERS))
            stack[-1].set(xlabel="Steps", xlim=(0, None))


def _columns(panels: int) -> int:
    """Up to five panels a row, and more only to keep a whole suite roughly square."""
    rows = -(-panels // max(5, round(panels**0.5)))
    return -(-panels // rows)


def _left(study: Study, method: str) -> str:
    count = sum(not has_ended(run_dir) for groups in study.values() for run_dir in groups.get(method, ()))
    return f" ({count} failed or unfinished)" if count else ""


def _runs(curve: Curve | None) -> int:
    return 0 if curve is None else curve.runs


def _panel(axes: Axes, drawn: Mapping[str, Curve | None], methods: Sequence[str]) -> None:
    for method, curve in drawn.items():
        if curve is not None:
            look = look_of(methods.index(method))
            axes.plot(curve.steps, curve.middle, marker="o" if len(curve.steps) == 1 else None, **look)
            axes.fill_between(curve.steps, curve.low, curve.high, color=look["color"], alpha=0.15, linewidth=0)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
