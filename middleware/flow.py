"""Finding this iteration's data in the context."""

from collections.abc import Iterable
from typing import Any

from engine.data.columns import Columns
from engine.data.layouts import stream_rows, valid_of
from engine.data.transfers import opened, to_host
from engine.runner.context import Context, peek

# The fields that collectors write, and the time axis of each.
TIME_AXIS = {"trajectories": 0, "episodes": 1}


def collected(ctx: Context) -> tuple[str, Any]:
    """The name and value of the field that holds this iteration's fresh data. The value may be None."""
    return ("trajectories", ctx.trajectories) if ctx.episodes is None else ("episodes", ctx.episodes)


def fresh_rows(ctx: Context, columns: Iterable[str]) -> Columns | None:
    """The valid rows of this iteration's `trajectories` or `episodes`, or None if it has neither.

    They are arrays, in the order of time within each `stream`, which is the number of a row's environment or episode.
    They also have those of `columns` that the data has.
    """
    name, batch = collected(ctx)
    if batch is None:
        return None
    whole = opened(batch)
    wanted = Columns({key: whole[key] for key in (*columns, "stream") if key in whole}, valid=valid_of(whole))
    rows, stream = stream_rows(to_host(wanted), TIME_AXIS[name])
    rows.setdefault("stream", stream)
    return rows


def fragments_in(trajectories: Columns) -> list[Columns]:
    """The one [T, streams] fragment, or with several agents each policy's."""
    is_one = "reward" in trajectories and not isinstance(trajectories["reward"], dict)
    return [trajectories] if is_one else list(trajectories.values())


def first_stream(fragment: Any) -> int:
    """Which environment a fragment's first column is. It tells apart the collectors whose fragments take turns."""
    return int(fragment["stream"][0, 0]) if "stream" in fragment else 0


def enhanced_now(ctx: Context, wired: str | None) -> tuple[str, Any]:
    """The name of the field that the wiring check chose, or failing that the one that has data, and a `peek` at it."""
    name = wired or ("train_data" if peek(ctx, "train_data") is not None else collected(ctx)[0])
    return name, peek(ctx, name)
