"""The words and numbers of figures and tables."""

import math
from collections.abc import Collection

from treadle.experiments.metrics import RETURN, TRAINING_RETURN


def printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def counted(label: str, runs: Collection[int]) -> str:
    """With the number of its runs, which may differ between environments."""
    fewest, most = min(runs), max(runs)
    count = f"{fewest} to {most} runs" if fewest < most else {0: "no data", 1: "1 run"}.get(most, f"{most} runs")
    return f"{printable(label)}, {count}"


def title_of(metric: str) -> str:
    if metric.startswith("reward/") and metric.endswith("/return"):
        return f"Learned return ({printable(metric.split('/')[1])})"
    return {RETURN: "True return", TRAINING_RETURN: "True return in training"}.get(metric, printable(metric))


def number(value: float) -> str:
    """To four significant digits, but with no exponent for a large score."""
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e12 else f"{value:.4g}"


def plus_minus(mean: float, deviation: float | None) -> str:
    """Both to the same decimal place, which gives the larger three significant digits."""
    size = max(abs(mean), deviation or 0)
    if deviation is None or not 1e-4 < size < 1e12:
        return number(mean) if deviation is None else f"{number(mean)} ± {number(deviation)}"
    decimals = max(2 - math.floor(math.log10(size)), 0)
    return f"{mean:,.{decimals}f} ± {deviation:,.{decimals}f}"
