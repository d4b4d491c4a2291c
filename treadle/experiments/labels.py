"""The words and numbers of figures and tables."""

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


def number(value: float, digits: int = 4) -> str:
    """To so many significant digits, but with no exponent for a large score."""
    return f"{value:,.0f}" if 10 ** (digits - 1) <= abs(value) < 1e12 else f"{value:.{digits}g}"
