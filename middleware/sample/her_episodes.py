"""HER with a model in DI-engine's form, whose `estimate` turns one episode into a list of relabelled ones."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from engine.data.batch import to_arrays, to_tensors
from engine.data.columns import Columns, concatenate, map_columns, row_count, select
from engine.data.returns import discount_of
from engine.data.rows import are_transitions, column_of, transitions_of
from engine.errors import TreadleError
from engine.replay.windows import sliding_windows


class EpisodeModel(Protocol):
    episode_size: int | None

    def estimate(self, episode: list[Columns]) -> Sequence[Sequence[Mapping[str, Any]]]: ...


def relabelled_episodes(model: EpisodeModel, episodes: Sequence[Columns], gamma: float, nstep: int) -> Columns:
    """The rows of every episode that the model gives, or with `nstep` over 1 the window from each row."""
    whose, made = f"{type(model).__name__}.estimate", []
    for episode in episodes:
        given = model.estimate(transitions_of(map_columns(np.copy, episode)))
        if not (isinstance(given, list | tuple) and all(map(are_transitions, given))):
            raise TreadleError(f"{whose} should return a list of episodes, each a list of transitions.")
        made += [_as_rows(each, to_tensors(episode), gamma, whose) for each in given]
    if not made:
        raise TreadleError(f"{whose} gave no episode at all. Have it return at least the one that it was given.")
    if nstep > 1:
        made = [sliding_windows(select(rows, np.s_[:, None]), nstep, row_count(rows)) for rows in made]
    return concatenate(made)


def _as_rows(transitions: Sequence[Mapping[str, Any]], like: Columns, gamma: float, whose: str) -> Columns:
    rows = Columns({name: column_of(transitions, name, like[name], whose) for name in like.keys() - {"discount"}})
    if "done" in transitions[0]:
        rows["terminated"] = column_of(transitions, "done", like["terminated"], whose)
    rows = to_arrays(rows)
    rows["discount"] = discount_of(rows.terminated, gamma)
    return rows
