"""Putting episodes together for a stage that keeps its own store of them."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from engine.data.batch import Batch
from engine.data.columns import Columns, concatenate, row_count, select
from engine.data.layouts import swap_axes
from engine.data.transfers import to_host
from middleware.reward_models.streams import EpisodeStates


class EpisodeAssembler:
    """Holds these `columns` of each row until its episode ends, whichever collector it is from.

    Of an episode that runs past `longest` rows, it may forget all but the latest `longest`.
    """

    def __init__(self, columns: Iterable[str], longest: int) -> None:
        self._columns, self._longest = tuple(columns), longest
        self._under_way = EpisodeStates(list)

    def add(self, trajectories: Batch) -> Columns | None:
        """The episodes that end in this [T, envs] fragment, as arrays of one after another. None if none does."""
        fragment = to_host(trajectories)
        kept, finished = Columns({name: fragment[name] for name in self._columns}), []

        def extend(pieces: list[Columns], times: np.ndarray, env: int, ends: bool) -> list[Columns]:
            pieces.append(select(kept, (times, env)))
            if ends:
                finished.extend(pieces)
            while sum(map(row_count, pieces[1:])) >= self._longest:
                del pieces[0]
            return pieces

        self._under_way.advance(fragment, extend)
        return concatenate(finished) if finished else None

    def add_episodes(self, episodes: Batch) -> Columns | None:
        """The same for padded [episodes, T] episodes."""
        return self.add(swap_axes(to_host(episodes)))

    def state_dict(self) -> dict[str, Any]:
        return self._under_way.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._under_way.load_state_dict(state)
