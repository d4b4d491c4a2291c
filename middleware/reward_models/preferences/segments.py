"""Cutting episodes into the segments that a teacher compares."""

import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from engine.data.batch import to_arrays
from engine.data.columns import Columns, concatenate, leaves, row_count, select
from engine.data.transfers import copied
from middleware.reward_models.streams import EpisodeStates

COLUMNS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")


class Segment(NamedTuple):
    rows: Columns
    clip: bytes | None = None  # an animated WebP


def fingerprint(rows: Columns) -> bytes:
    """Equal for segments with the same steps."""
    steps = sorted(leaves({name: rows[name] for name in ("obs", "action", "next_obs")}), key=lambda leaf: leaf[0])
    return hashlib.sha256(b"".join(column.tobytes() for _, column in steps)).digest()


class SegmentCutter:
    """A segment is `length` steps of one episode, or fewer if a termination ends it.

    What is left at a time limit is dropped, since its return is smaller for no fault of the agent's. An episode that
    is shorter than one segment is kept whole.
    """

    def __init__(self, length: int, columns: tuple[str, ...] = COLUMNS) -> None:
        self._length, self._columns = length, columns
        self._episodes = EpisodeStates(lambda: ([], 0))  # the pieces of the next segment, and the steps so far

    def cut(self, fragment: Columns) -> list[Columns]:
        """The segments that end in this [T, envs] fragment, which is on the host."""
        kept, segments, length = Columns({name: fragment[name] for name in self._columns}), [], self._length

        def visit(so_far: tuple[list[Columns], int], times: np.ndarray, env: int, ends: bool) -> tuple[list, int]:
            pieces, steps = [*so_far[0], select(kept, (times, env))], so_far[1] + len(times)
            if not ends and steps // length == so_far[1] // length:
                return pieces, steps
            rows = concatenate([to_arrays(piece) for piece in pieces])
            parts = [copied(select(rows, slice(at, at + length))) for at in range(0, row_count(rows), length)]
            is_finished = steps % length == 0 or (ends and (rows.terminated[-1] or steps < length))
            segments.extend(parts if is_finished else parts[:-1])
            return [] if is_finished else parts[-1:], steps

        self._episodes.advance(fragment, visit)
        return segments

    def state_dict(self) -> dict[str, Any]:
        return self._episodes.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._episodes.load_state_dict(state)
