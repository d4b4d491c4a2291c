"""Gathering fragments into whole episodes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from engine.data.batch import Batch, make_batch, to_arrays
from engine.data.columns import Columns, concatenate, row_count, select
from engine.data.layouts import pad_episodes
from engine.runner.context import Context
from engine.runner.declaration import Middleware
from engine.runner.marks import FRESH_DATA
from engine.runner.roles import Role
from engine.runner.stage import stage
from engine.runner.task import task
from middleware import flow
from middleware.monitor.untrained import HoldsRowsBack

Pieces = list[list[Columns]]  # for each stream, the rows of its unfinished episode


def ended_episodes(unfinished: Pieces, fragment: Columns) -> list[Columns]:
    """The episodes that end in this fragment, in the order in which they ended. The rest goes to `unfinished`."""
    starts, episodes = [0] * len(unfinished), []

    def add_piece(stream: int, stop: int) -> None:
        steps = starts[stream] + np.flatnonzero(fragment["valid"][starts[stream] : stop, stream])
        if len(steps):
            unfinished[stream].append(select(fragment, (steps, stream)))
        starts[stream] = stop

    for time, stream in np.argwhere(fragment["terminated"] | fragment["truncated"]):
        add_piece(stream, time + 1)
        episodes.append(concatenate(_alike(unfinished[stream])))
        unfinished[stream].clear()
    for stream in range(len(unfinished)):
        add_piece(stream, row_count(fragment))
    return episodes


def padded(episodes: list[Columns]) -> Batch:
    return make_batch(pad_episodes(_alike(episodes)))


def _alike(parts: list[Columns]) -> list[Columns]:
    """With only the columns that all have. Rows from a checkpoint may lack one that the policy now records."""
    if all(part.keys() == parts[0].keys() for part in parts):
        return parts
    names = [name for name in parts[0] if all(name in part for part in parts)]
    return [Columns({name: part[name] for name in names}) for part in parts]


def pieces_to_state(unfinished: Pieces) -> Pieces:
    return [[concatenate(_alike(pieces))] if pieces else [] for pieces in unfinished]


def pieces_from_state(state: Any) -> Pieces:
    return [[to_arrays(piece) for piece in pieces] for pieces in state]


class _EpisodeJoiner(HoldsRowsBack):
    def __init__(self) -> None:
        self._unfinished: dict[int, Pieces] = {}  # by a fragment's first stream

    def __call__(self, ctx: Context) -> None:
        if ctx.trajectories is None:
            return
        fragment = to_arrays(ctx.trajectories)
        unfinished = self._unfinished.setdefault(flow.first_stream(fragment), [[] for _ in fragment["reward"][0]])
        for stream in np.flatnonzero(fragment.pop("restarted")[0]) if "restarted" in fragment else ():
            unfinished[stream].clear()
        episodes = ended_episodes(unfinished, fragment)
        ctx.trajectories = ctx.other_agents = None
        ctx.episodes = padded(episodes) if episodes else None
        self._has_given |= bool(episodes)

    def on_finish(self, ctx: Context) -> None:
        # Each collector may have a joiner, so the first speaks for all, by the whole run's count of episodes.
        if not (self._has_given or ctx.env_episode or task.router.index):
            self.warn_untrained("no episode ended. Give the environment a time limit, or raise run.env_steps.")

    def state_dict(self) -> dict[str, Any]:
        return {"unfinished": {first: pieces_to_state(each) for first, each in self._unfinished.items()}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._unfinished = {first: pieces_from_state(each) for first, each in state["unfinished"].items()}


@stage(
    roles=[Role.LEARNER, Role.COLLECTOR],
    reads=[FRESH_DATA],
    writes=["episodes"],
    forbids={"episodes": "Those are whole already, so take it out."},
)
def episode_joiner() -> Middleware:
    """Hold the rows of `ctx.trajectories` until their episode ends, and then give it in the padded `ctx.episodes`."""
    return _EpisodeJoiner()
