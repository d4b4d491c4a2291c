"""A study's results as Markdown, CSV and LaTeX. Names are the user's text, and each format shows them as typed."""

import csv
import math
import re
from collections.abc import Mapping, Sequence
from io import StringIO
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from treadle.experiments.groups import methods_in
from treadle.experiments.labels import plus_minus, printable, title_of
from treadle.experiments.metrics import RETURN
from treadle.experiments.scores import FinalScores, mean_and_deviation
from treadle.outputs import save

if TYPE_CHECKING:
    from treadle.experiments.aggregate import Aggregate
    from treadle.experiments.estimates import Estimate

Record = Mapping[str, str | float | None]

_LATEX = {
    **{letter: f"\\{letter}" for letter in "&%$#_{}"},
    **{letter: f"{{{letter}}}" for letter in "[]*`'\""},  # which would join the \\ before them, or make a ligature
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
}


class Table(NamedTuple):
    rows: list[list[str]]  # for a reader, with the headings first
    note: str
    records: list[Record]  # the same figures unrounded, for a program


def of_scores(scores: FinalScores, metric: str = RETURN) -> Table:
    """The longer of the lists of methods and of environments runs downwards."""
    methods = methods_in(scores)
    records = {(env, method): _summary(each) for env in scores for method, each in scores[env].items()}
    counts = {len(each) for env in scores for each in scores[env].values()}
    rows = [["Method", *scores]]
    rows += [[method, *(_cell(records.get((env, method)), len(counts) > 1) for env in scores)] for method in methods]
    if len(scores) > len(methods):
        rows = [list(column) for column in zip(["Environment", *scores], *rows[1:], strict=True)]
    over = "the number of runs in brackets" if len(counts) > 1 else f"{min(counts)} runs" if counts != {1} else "1 run"
    note = f"{title_of(metric)}, as each run ended: the mean ± standard deviation over {over}."
    return Table(rows, note, [{"env": env, "method": method, **each} for (env, method), each in records.items()])


def of_aggregate(found: "Aggregate") -> Table:
    estimates = [("interquartile mean", method, "", mean) for method, mean in found.means.items()]
    estimates += [("probability of improvement", *pair, each) for pair, each in found.improvements.items()]
    rows = [["Statistic", "Method", "Estimate", "95% interval"]]
    rows += [
        [name.capitalize(), f"{method} over {other}" if other else method, f"{each.value:.3f}", _interval(each)]
        for name, method, other, each in estimates
    ]
    records: list[Record] = [
        {"statistic": name, "method": method, "over": other, **{key: float(at) for key, at in each._asdict().items()}}
        for name, method, other, each in estimates
    ]
    return Table(rows, f"{found.scale} Intervals are from a stratified bootstrap.", records)


def write(table: Table, path: Path) -> None:
    text = {".md": markdown, ".csv": _csv, ".tex": _latex}[path.suffix.lower()](table)
    save(path, text.encode())


def markdown(table: Table) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|~&$])", r"\\\1", printable(text))

    headings, *rows = [f"| {' | '.join(map(escaped, row))} |" for row in table.rows]
    return "\n".join([headings, "|-" * len(table.rows[0]) + "|", *rows, "", escaped(table.note), ""])


def _csv(table: Table) -> str:
    def cell(value: str | float | None) -> str | float | None:
        if isinstance(value, str):  # a spreadsheet would run these as formulas
            return f"'{printable(value)}" if value.lstrip().startswith(("=", "+", "-", "@")) else printable(value)
        return None if value is None or math.isnan(value) else value

    csv.writer(text := StringIO()).writerows([table.records[0], *(map(cell, each.values()) for each in table.records)])
    return text.getvalue()


def _latex(table: Table) -> str:
    def escaped(text: str) -> str:
        text = re.sub("-(?=-)", "-{}", printable(text).translate(str.maketrans(_LATEX)))
        return re.sub(r"(?<!\S)-(?=\d)", "$-$", text)

    headings, *rows = [" & ".join(map(escaped, row)) + r" \\" for row in table.rows]
    begin = [f"% {printable(table.note)}", r"% Needs \usepackage{booktabs}."]
    begin += [rf"\begin{{tabular}}{{{'l' * len(table.rows[0])}}}", r"\toprule", headings, r"\midrule"]
    return "\n".join([*begin, *rows, r"\bottomrule", r"\end{tabular}", ""])


def _summary(scores: Sequence[float | None]) -> dict[str, float | None]:
    mean, deviation = mean_and_deviation(scores)
    return {"runs": len(scores), "finished": len(scores) - scores.count(None), "mean": mean, "std": deviation}


def _cell(record: Mapping[str, float | None] | None, with_count: bool) -> str:
    if record is None:
        return ""
    if (mean := record["mean"]) is None:
        return f"{record['finished']} of {record['runs']} finished"
    return plus_minus(mean, record["std"]) + f" ({record['runs']})" * with_count


def _interval(estimate: "Estimate") -> str:
    return "" if math.isnan(estimate.low) else f"{estimate.low:.3f} to {estimate.high:.3f}"
