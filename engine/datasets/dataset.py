"""A dataset in memory."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from engine.data.batch import Batch, make_batch
from engine.data.columns import Columns, leaves, map_columns, row_count, select
from engine.data.returns import discount_of
from engine.envs.spaces import HasSpaces, SpaceReader, no_action
from engine.errors import ConfigError

_FRAGMENT_STEPS = 4096


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Every recorded row, in order, in the dtypes that a collector would give.

    `rows` has `obs`, `action` (on the environment's scale), `reward`, `next_obs`, `terminated`, `truncated` and
    `complete`. Each episode's last row has one of the two flags. A row is not `complete` if its episode was cut off
    and what followed it was not recorded; its `next_obs` then repeats its `obs`.
    """

    source: str
    observation_space: Space
    action_space: Space
    rows: Columns

    def __len__(self) -> int:
        return row_count(self.rows)

    def __repr__(self) -> str:
        return f"{self.source}: {len(self):,} rows in {len(self.returns):,} episodes"

    @cached_property
    def returns(self) -> np.ndarray:
        """Each episode's undiscounted return."""
        return np.add.reduceat(self.rows.reward, self._bounds[:-1], dtype=np.float64)

    def episodes(self) -> Iterator[Columns]:
        """Each episode's rows, which are views."""
        return (select(self.rows, slice(start, end)) for start, end in pairwise(self._bounds))

    def transitions(self) -> Columns:
        """The complete rows. Where one was left out, the row before it is truncated, and bootstraps from it."""
        rows = Columns(self.rows)
        complete = rows.pop("complete")
        if complete.all():
            return rows
        rows["truncated"] = rows.truncated | (~np.append(complete[1:], True) & ~rows.terminated)
        return select(rows, complete)

    def fragments(self, gamma: float) -> Iterator[Batch]:
        """Copies of the transitions, as a collector with one environment would give them: [T, 1] at a time."""
        rows = self.transitions()
        rows.update(discount=discount_of(rows.terminated, gamma), valid=np.ones_like(rows.terminated))
        for start in range(0, row_count(rows), _FRAGMENT_STEPS):
            yield make_batch(map_columns(np.copy, select(rows, np.s_[start : start + _FRAGMENT_STEPS, None])))

    def state_dict(self) -> dict[str, Any]:
        """A checkpoint holds a fingerprint in place of the data."""
        return {"rows": len(self), "sha256": self._sha256}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["sha256"] != self._sha256:
            change = "other values" if state["rows"] == len(self) else f"{len(self):,} rows, not {state['rows']:,}"
            raise ConfigError(
                f"data.source: {self.source} has changed since the run began: it has {change}. Give the data as it "
                "was, or start a new run from these weights with run.init_from."
            )

    @cached_property
    def _bounds(self) -> np.ndarray:
        return np.append(0, np.flatnonzero(self.rows.terminated | self.rows.truncated) + 1)

    @cached_property
    def _sha256(self) -> str:
        digest = hashlib.sha256()
        for path, column in sorted(leaves(self.rows), key=lambda leaf: leaf[0]):
            digest.update(repr((path, column.shape, column.dtype.name)).encode())
            digest.update(np.ascontiguousarray(column).data)
        return digest.hexdigest()


def placeholder(envs: HasSpaces | None) -> Dataset:
    """One row, in the spaces of `envs` if there are any, so that a pipeline can be drawn before it has data."""
    observation_space = getattr(envs, "observation_space", spaces.Box(-1, 1))
    action_space = getattr(envs, "action_space", spaces.Box(-1, 1))
    obs, yes = SpaceReader(observation_space).one(observation_space.sample()), np.ones(1, bool)
    rows = Columns(obs=obs, action=no_action(action_space)[None], reward=np.zeros(1, np.float32), next_obs=obs)
    return Dataset("", observation_space, action_space, Columns(rows, terminated=yes, truncated=~yes, complete=yes))
