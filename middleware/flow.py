"""Finding this iteration's data in the context."""

from typing import Any

from engine.data.columns import Columns
from engine.runner.context import Context, peek

# The fields that collectors write, and the time axis of each.
TIME_AXIS = {"trajectories": 0, "episodes": 1}


def collected(ctx: Context) -> tuple[str, Any]:
    """The name and value of the field that holds this iteration's fresh data. The value may be None."""
    return ("trajectories", ctx.trajectories) if ctx.episodes is None else ("episodes", ctx.episodes)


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
