"""Writes the table of docs/results.md, and draws its plots, from the files that `results.py` has kept.

python benchmarks/results_page.py
"""

import json
import math
import re
from pathlib import Path
from statistics import fmean, median

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from scores import CURVES, QUICK, ROWS

from treadle import load_config

DOCS = Path(__file__).resolve().parents[1] / "docs"
HEADINGS = "`treadle train`", "Steps", "Mean", "Lowest", "Highest", "Published", "Mark", "Seeds at the mark", "Training"
COLUMNS = 4


def kept():
    files = {name: CURVES / f"{name}.jsonl" for name in ROWS}
    return {name: list(map(json.loads, file.read_text().splitlines())) for name, file in files.items() if file.exists()}


def number(value):
    return f"{value:,.{0 if abs(value) >= 100 else 1}f}".removesuffix(".0").replace("-", "\N{MINUS SIGN}")


def cells(row, runs):
    cfg = load_config(*row.arguments)
    ended_early = runs and cfg.eval.stop_value is not None
    steps = EngFormatter(sep="")(round(max(run["steps"][-1] for run in runs), -4) if ended_early else cfg.run.env_steps)
    published = "" if row.published is None else f"{number(row.published)}, {row.source}"
    if not runs:
        return f"`{row.command}`", steps, "Not measured", "", "", published, number(row.mark), "", ""
    scores = [run["score"] for run in runs]
    reached = f"{sum(score >= row.mark for score in scores)} of {len(scores)}"
    mean, *extremes = map(number, (fmean(scores), min(scores), max(scores)))
    mean = mean if fmean(scores) >= row.mark else f"**{mean}**"
    reached = reached if min(scores) >= row.mark or row.seeds < QUICK else f"**{reached}**"
    seconds = median(run["seconds"] for run in runs)
    time = f"{seconds:.0f} s" if seconds < 180 else f"{seconds / 60:.0f} min"
    return f"`{row.command}`", steps, mean, *extremes, published, number(row.mark), reached, time


def table(results):
    head, *rows = (f"| {' | '.join(each)} |" for each in [HEADINGS, *(cells(ROWS[n], results.get(n)) for n in ROWS)])
    return "\n".join([head, "|-" * len(HEADINGS) + "|", *rows, ""]).replace("|  ", "| ")


def draw(results, path):
    lines = math.ceil(len(results) / COLUMNS)
    figure = Figure(figsize=(10, 1.9 * lines), dpi=90, layout="constrained")
    for place, (name, runs) in enumerate(results.items(), start=1):
        axes = figure.add_subplot(lines, COLUMNS, place)
        for run in runs:
            axes.plot(run["steps"], run["returns"], color="#d9622b", linewidth=1, alpha=0.7)
        if ROWS[name].published is not None:
            axes.axhline(ROWS[name].published, color="#7b8794", linestyle="--", linewidth=1)
        axes.set_title(name, loc="left", fontsize=10)
        axes.set_xlim(0)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("Steps", fontsize=10)
    figure.supylabel("Return", fontsize=10)
    figure.savefig(path)


def main():
    results, page = kept(), DOCS / "results.md"
    text = re.sub(r"(^\|.*\n)+", table(results), page.read_text(encoding="utf-8"), count=1, flags=re.MULTILINE)
    page.write_text(text, encoding="utf-8")
    draw(results, DOCS / "images" / "results.png")


if __name__ == "__main__":
    main()
