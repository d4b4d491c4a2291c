"""What all figures share: their style, a colour for each method, the legend and the file formats."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from textwrap import fill
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from engine.notices import log
from treadle.outputs import save

_STYLE: dict[Any, object] = {
    "text.parse_math": False,  # labels are the user's text
    "text.usetex": False,
    "svg.fonttype": "none",
    "pdf.fonttype": 42,  # journals refuse the default, Type 3
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": "medium",
}
_DASHES = ("-", "--", ":", "-.")
_LETTERS_AN_INCH, _INCHES_A_LINE = 10, 0.21


def look_of(index: int) -> dict[str, Any]:
    """A method's colour and dashes."""
    colours = matplotlib.rcParamsDefault["axes.prop_cycle"].by_key()["color"]
    return {"color": colours[index % len(colours)], "linestyle": _DASHES[index // len(colours) % len(_DASHES)]}


@contextmanager
def figure_in(paths: Sequence[Path], size: tuple[float, float], note: str, legend: Sequence[str]) -> Iterator[Figure]:
    """Saved to each path at the end. `size` is in inches, without the note above and the legend below."""
    width, letters = size[0], int(size[0] * _LETTERS_AN_INCH)
    captions, note = [fill(caption, letters) for caption in legend], fill(note, letters * 3 // 2)
    columns = max(min(letters // (max(map(len, captions)) + 8), len(captions)), 1)
    lines = -(-len("\n".join(captions).splitlines()) // columns) + len(note.splitlines())
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(width, size[1] + _INCHES_A_LINE * (lines + 1)), dpi=120, layout="constrained")
        yield figure
        figure.suptitle(note, fontsize=9, x=0.01, ha="left")
        handles = [Line2D([], [], **look_of(index)) for index in range(len(captions))]
        drawn = figure.legend(handles, ["run"] * len(handles), frameon=False, loc="outside lower left", ncols=columns)
        for text, caption in zip(drawn.get_texts(), captions, strict=True):
            text.set_text(caption)  # given as a label, a name that starts with _ would be dropped
        lacking = [_saved_with_gaps(figure, path) for path in paths]
    if any(lacking):
        log.warning("The font lacks some letters of the labels. An .svg keeps them as text.")


def _saved_with_gaps(figure: Figure, path: Path) -> bool:
    with warnings.catch_warnings(record=True, action="always") as remarks:
        figure.savefig(picture := BytesIO(), format=(kind := path.suffix.lower()[1:]))
    save(path, picture.getvalue())
    return kind != "svg" and any("missing from" in str(remark.message) for remark in remarks)
