"""Drawing learning curves, into a file or as text."""

import warnings
from collections.abc import Mapping
from io import BytesIO
from itertools import pairwise
from pathlib import Path
from textwrap import fill

import numpy as np
import plotille

from engine.notices import log
from treadle.experiments.curves import RETURN, TRAINING_RETURN, Curve
from treadle.outputs import save

FORMATS = (".png", ".svg")
_DASHES = ("-", "--", ":", "-.")
_TEXT_HEIGHT = 10
_CAPTION_LETTERS, _INCHES_A_LINE = 70, 0.21


Curves = Mapping[str, Curve | None]


def draw(curves: Curves, path: Path, metric: str = RETURN, learned: Mapping[str, Curves] | None = None) -> None:
    """Each of the `learned` returns, by its metric, gets a panel under the first."""
    import matplotlib  # which is slow, and the terminal's curves need none of it
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    colours = matplotlib.rcParamsDefault["axes.prop_cycle"].by_key()["color"]
    captions = [fill(_caption(label, curve), _CAPTION_LETTERS) for label, curve in curves.items()]
    panels = {"True return" if metric == RETURN else metric: curves}
    panels |= {learned_title(name): each for name, each in (learned or {}).items()}
    height = 1.5 + 2.5 * len(panels) + _INCHES_A_LINE * len("\n".join(captions).splitlines())
    # Labels are the user's text.
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none"}):
        figure = Figure(figsize=(7, height), dpi=120, layout="constrained")
        column = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
        for axes, (title, drawn) in zip(column, panels.items(), strict=True):
            for index, curve in enumerate(drawn.values()):
                colour, dashes = colours[index % len(colours)], _DASHES[index // len(colours) % len(_DASHES)]
                steps, middle = np.empty((2, 0)) if curve is None else (curve.steps, curve.middle)
                axes.plot(steps, middle, dashes, color=colour, marker="o" if len(steps) == 1 else None)
                if curve is not None:
                    axes.fill_between(steps, curve.low, curve.high, color=colour, alpha=0.15, linewidth=0)
            axes.set_ylabel(title)
            axes.spines[["top", "right"]].set_visible(False)
        column[0].set_title("Interquartile mean over seeds, with its 95% bootstrap interval", fontsize=9, loc="left")
        column[-1].set(xlabel="Steps", xlim=(0, None))
        column[-1].xaxis.set_major_formatter(EngFormatter(sep=""))
        lines = column[0].get_lines()
        legend = figure.legend(lines, ["run"] * len(lines), frameon=False, loc="outside lower left")
        for text, caption in zip(legend.get_texts(), captions, strict=True):
            text.set_text(caption)  # given as a label, a name that starts with _ would be dropped
        with warnings.catch_warnings(record=True, action="always") as remarks:
            figure.savefig(picture := BytesIO(), format=path.suffix.lower()[1:])
    if path.suffix.lower() == ".png" and any("missing from" in str(remark.message) for remark in remarks):
        log.warning("The font lacks some letters of the labels. An .svg keeps them as text.")
    save(path, picture.getvalue())


def learned_title(metric: str) -> str:
    return "True return in training" if metric == TRAINING_RETURN else f"Learned return ({metric.split('/')[1]})"


def as_text(curves: Curves, width: int) -> str:
    """A panel for each group, all on the same scales."""
    drawn = [curve for curve in curves.values() if curve is not None]
    low, high = min(each.middle.min() for each in drawn), max(each.middle.max() for each in drawn)
    last, panels = max(each.steps[-1] for each in drawn), []
    for label, curve in curves.items():
        if curve is None:
            panels.append(_caption(label, curve))
            continue
        ending = f"ends at {curve.middle[-1]:.4g} ({curve.low[-1]:.4g} to {curve.high[-1]:.4g})"
        panels.append(panel(f"{_caption(label, curve)}: {ending}", curve.steps, curve.middle, width, (last, low, high)))
    return "\n".join(panels)


def panel(
    title: str,
    steps: np.ndarray,
    values: np.ndarray,
    width: int,
    scales: tuple[float, float, float] | None = None,
    unit: str = "steps",
) -> str:
    """`scales` are the last step, and the lowest and highest value."""
    last, low, high = scales or (steps[-1], values.min(), values.max())
    margin = (high - low) / 50 or 1  # the canvas drops points that round onto its edge
    columns = max(min(width - 12, 80), 20)
    canvas = plotille.Canvas(
        columns, _TEXT_HEIGHT, 0, float(low - margin), float(last or 1) * 1.02, float(high + margin)
    )
    points = list(zip(steps.tolist(), values.tolist(), strict=True))
    for start, end in pairwise([points[0], *points]):
        canvas.line(*start, *end)
    labels = [f"{high:.4g}", *[""] * (_TEXT_HEIGHT - 2), f"{low:.4g}"]
    lines = [f"{label:>9} │{line}" for label, line in zip(labels, canvas.plot().splitlines(), strict=True)]
    axis = [f"{'':9} └{'─' * columns}", f"{'':10} 0{f'{last:,.0f} {unit}':>{columns - 1}}"]
    return "\n".join(["", f"{'':11}{title}", *lines, *axis])


def _caption(label: str, curve: Curve | None) -> str:
    printable = "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in label)
    return f"{printable}, {'no data' if curve is None else '1 run' if curve.runs == 1 else f'{curve.runs} runs'}"
