"""The figure of `--aggregate`: interquartile means, performance profiles and probabilities of improvement."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes

from treadle.experiments.aggregate import Aggregate
from treadle.experiments.estimates import Estimate
from treadle.experiments.figures import figure_in, look_of
from treadle.experiments.labels import counted, printable

_WIDTH, _LEAST_HEIGHT, _INCHES_A_BAR = 11, 3.2, 0.3
_LABEL_LETTERS = 16


def draw(found: Aggregate, paths: Sequence[Path]) -> None:
    colours = {method: look_of(index)["color"] for index, method in enumerate(found.means)}
    # Long names would squeeze the panels, so the legend then gives each a number.
    is_short = max(map(len, found.means)) <= _LABEL_LETTERS
    tags = {method: printable(method) if is_short else f"({index})" for index, method in enumerate(found.means, 1)}
    means = [(tags[method], colours[method], mean) for method, mean in found.means.items()]
    improvements = [
        (f"{tags[one]} over {tags[other]}", colours[one], each) for (one, other), each in found.improvements.items()
    ]
    size = (_WIDTH, max(_LEAST_HEIGHT, 1 + _INCHES_A_BAR * max(len(means), len(improvements))))
    legend = [
        f"{'' if is_short else tags[method]} {counted(method, [runs])}".lstrip() for method, runs in found.runs.items()
    ]
    with figure_in(
        paths, size, f"{found.scale} Bars and bands are 95% stratified bootstrap intervals.", legend
    ) as figure:
        panels = figure.subplots(1, 3 if improvements else 2)
        _bars(panels[0], means)
        panels[0].set(title="Interquartile mean", xlabel="Normalised score")
        for index, profile in enumerate(found.profiles.values()):
            panels[1].plot(found.thresholds, profile.value, **(look := look_of(index)))
            panels[1].fill_between(found.thresholds, *profile[1:], color=look["color"], alpha=0.15, linewidth=0)
        panels[1].set(title="Performance profile", xlabel="Normalised score", ylabel="Share of runs above it")
        panels[1].set_ylim(-0.02, 1.02)
        if improvements:
            _bars(panels[2], improvements)
            panels[2].axvline(0.5, color="grey", linestyle=":", linewidth=1)
            panels[2].set(title="Probability of improvement", xlabel="Probability", xlim=(-0.02, 1.02))


def _bars(axes: Axes, bars: Sequence[tuple[str, str, Estimate]]) -> None:
    axes.use_sticky_edges = False
    for row, (_, colour, (value, low, high)) in enumerate(bars):
        axes.barh(row, high - low, 0.5, low, color=colour, alpha=0.6)
        axes.vlines(value, row - 0.25, row + 0.25, color="black")
    axes.set_yticks(range(len(bars)), [label for label, *_ in bars])
    axes.set_ylim(len(bars) - 0.25, -0.75)
    axes.spines["left"].set_visible(False)
    axes.tick_params(axis="y", length=0)
