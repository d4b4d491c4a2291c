"""Learning curves as text, for a terminal."""

from collections.abc import Mapping
from itertools import pairwise

import numpy as np
import plotille

from treadle.experiments.curves import Curve
from treadle.experiments.labels import counted

_TEXT_HEIGHT = 10


def as_text(curves: Mapping[str, Curve | None], width: int) -> str:
    """A panel for each group, all on the same scales."""
    drawn = [curve for curve in curves.values() if curve is not None]
    if not drawn:
        return "\n".join(counted(label, [0]) for label in curves)
    low, high = min(each.middle.min() for each in drawn), max(each.middle.max() for each in drawn)
    last, panels = max(each.steps[-1] for each in drawn), []
    for label, curve in curves.items():
        if curve is None:
            panels.append(counted(label, [0]))
            continue
        ending = f"ends at {curve.middle[-1]:.4g} ({curve.low[-1]:.4g} to {curve.high[-1]:.4g})"
        panels.append(
            panel(f"{counted(label, [curve.runs])}: {ending}", curve.steps, curve.middle, width, (last, low, high))
        )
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
