"""Replay: columns of transitions in one ring per environment."""

from typing import Any

import numpy as np

from engine.data.batch import Batch, as_array, make_batch, to_arrays
from engine.data.columns import Columns, leaves, map_columns, put, select, take
from engine.data.jit import kernel
from engine.data.layouts import stream_rows
from engine.data.priorities import PriorityTree
from engine.data.rings import Rings
from engine.errors import ConfigError, TreadleError

_REQUIRED = ("obs", "next_obs", "reward", "terminated", "truncated")
_PRIORITY_FLOOR = 1e-6  # so that a row with no error can still be drawn


class ReplayBuffer:
    """Holds the latest `size` transitions, shared evenly between the environments of the first push.

    Each observation is stored once, in its own dtype. Whatever goes in or comes out is a copy. Sampling is uniform
    until `prioritize` is called.
    """

    def __init__(self, size: int) -> None:
        if size < 1 or size != int(size):
            raise ConfigError(f"replay.size should be a whole number, 1 or more (got {size!r}).")
        self.size = int(size)
        self.rings = Rings(0, 1)
        self._observations: Any = None
        self._columns = Columns()
        self._form: set[tuple[Any, ...]] = set()
        self._tree: PriorityTree | None = None

    def __len__(self) -> int:
        return self.rings.rows

    @property
    def prioritized(self) -> bool:
        return self._tree is not None

    @property
    def folded(self) -> bool:
        """Whether the rows were folded over n steps before they were stored."""
        return "value_gamma" in self._columns

    @property
    def nbytes(self) -> int:
        """The memory that the stored columns take."""
        return sum(column.nbytes for _, column in leaves(self._storage())) if len(self) else 0

    def prioritize(self, alpha: float) -> None:
        """From now on, draw each row in proportion to its priority ** alpha. Rows already stored start equal."""
        if self._tree is not None and self._tree.alpha == alpha:
            return
        self._tree = PriorityTree(self.size, alpha)
        self._tree.set_to_top(self.rings.slots_at((np.arange(len(self)) + 0.5) / max(len(self), 1)))

    def push(self, trajectories: Any) -> None:
        """Store the valid rows of a [T, envs] fragment, or [T] rows of one environment.

        A `priority` column sets the rows' priorities; without one they take the highest in the buffer. A fragment
        that holds only some of the environments numbers its own in `stream`, and gives their total in `streams`.
        """
        columns = _complete(to_arrays(trajectories))
        if columns["reward"].ndim == 1:
            columns = select(columns, np.s_[:, None])
        numbers, total = columns.pop("stream", None), columns.pop("streams", None)
        rows, stream = stream_rows(columns, time_axis=0)
        if numbers is None or not len(stream):
            self._store(rows, stream, streams=columns["reward"].shape[1])
        else:
            self._store(rows, numbers[0][stream], streams=int(total[0, 0]))

    def push_episodes(self, episodes: Any) -> None:
        """Store padded [episodes, T] episodes, one after another in a single ring."""
        rows, episode = stream_rows(_complete(to_arrays(episodes)), time_axis=1)
        self._store(rows, np.zeros_like(episode), streams=1)

    def sample(self, count: int, rng: np.random.Generator, length: int | None = None, beta: float = 1.0) -> Batch:
        """`count` rows, or [count, length] windows with `valid`, drawn with replacement.

        Prioritised samples have the columns `weight` (for the loss) and `row_id` (for `update_priorities`).
        """
        return make_batch(self.gather(self.draw(count, rng), length, beta))

    def update_priorities(self, row_ids: Any, errors: Any) -> None:
        """Set each row's priority to the size of its error. Rows that have been overwritten are passed over."""
        if self._tree is None:
            raise TreadleError("This replay buffer is uniform. Call prioritize(alpha), or set replay.prioritized.")
        row_ids, errors = as_array(row_ids), as_array(errors)
        if row_ids.shape != errors.shape or not np.isfinite(errors).all():
            raise TreadleError(f"Priorities must be finite, one per row: got {errors.shape} for {row_ids.shape} rows.")
        slots = row_ids % self.size
        live = self.rings.row_ids(slots) == row_ids
        self._tree.set(slots[live], np.abs(errors[live], dtype=np.float64) + _PRIORITY_FLOOR)

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """The slots of `count` random rows."""
        if not len(self):
            raise TreadleError("The replay buffer is empty. Push trajectories before sampling.")
        fractions = rng.random(count)
        return self.rings.slots_at(fractions) if self._tree is None else self._tree.find(fractions)

    def gather(self, starts: np.ndarray, length: int | None = None, beta: float = 1.0) -> Columns:
        """The rows in these slots, or the windows that begin there."""
        slots, valid = (starts, None) if length is None else self.rings.windows(starts, length)
        rows = take(self._columns, slots)
        rows["obs"], rows["next_obs"] = take(self._observations, slots), self.next_observations(slots)
        if valid is not None:
            rows["valid"] = valid
        if self._tree is not None:
            rows["row_id"], rows["weight"] = self.rings.row_ids(slots), self._tree.weights(slots, beta)
        return rows

    def next_observations(self, slots: np.ndarray, key: str | None = None) -> Any:
        """`next_obs` of these rows; with a `key`, that part of it alone."""
        return take(self._observations if key is None else self._observations[key], self.rings.successor[slots])

    def _storage(self) -> Columns:
        return Columns(self._columns, obs=self._observations)

    def _store(self, rows: Columns, stream: np.ndarray, streams: int) -> None:
        if not len(stream):
            return
        rows.pop("valid", None)
        priorities, restarted = rows.pop("priority", None), rows.pop("restarted", np.False_)
        if not len(self):
            self._allocate(rows, streams)
        self._check_fits(rows, streams)
        next_obs = rows.pop("next_obs")
        ends = (rows["terminated"] | rows["truncated"]).astype(bool, copy=False)
        slots = self.rings.append(stream, self._follows(rows["obs"], next_obs, stream) & ~restarted, ends)
        self._make_room()
        if len(slots) > self.rings.capacity[-1]:  # the push may have gone right round a ring
            kept = len(slots) - 1 - np.unique(slots[::-1], return_index=True)[1]
            slots, rows, next_obs = slots[kept], take(rows, kept), take(next_obs, kept)
            priorities = None if priorities is None else priorities[kept]
        successors = self.rings.successor[slots]
        put(self._observations, successors, next_obs)
        put(self._storage(), slots, rows)
        if self._tree is not None and priorities is None:
            self._tree.set_to_top(slots)
        elif self._tree is not None:
            self.update_priorities(self.rings.row_ids(slots), priorities)

    def _follows(self, obs: Any, next_obs: Any, stream: np.ndarray) -> np.ndarray:
        """Whether each row starts where its stream's last row ended, so that the two can share that observation."""
        follows = np.ones(len(stream), bool)
        latest = self.rings.latest_places()

        def compare(start: np.ndarray, end: np.ndarray, store: np.ndarray) -> None:
            _keep_if_equal(follows, stream, latest, _as_bytes(start), _as_bytes(end), _as_bytes(store))

        map_columns(compare, obs, next_obs, self._observations)
        return follows

    def _allocate(self, rows: Columns, streams: int) -> None:
        if self.size < streams:
            raise ConfigError(f"replay.size is {self.size}, too small for {streams} environments. Raise it.")
        self.rings = Rings(self.size, streams)
        self._columns = map_columns(lambda column: np.zeros((self.size, *column.shape[1:]), column.dtype), rows)
        self._observations = self._columns.pop("obs")
        del self._columns["next_obs"]
        self._form = _describe(Columns(self._storage(), next_obs=self._observations))

    def _check_fits(self, rows: Columns, streams: int) -> None:
        if streams != len(self.rings.pushed):
            raise TreadleError(f"Replay was set up for {len(self.rings.pushed)} environments, but got {streams}.")
        if mismatches := _describe(rows) ^ self._form:
            differing = sorted({".".join(path) for path, *_ in mismatches})
            raise TreadleError(f"The columns {differing} differ from the first push in presence, shape or dtype.")

    def _make_room(self) -> None:
        for _, store in leaves(self._observations):
            if len(store) < self.rings.places:
                # In place, so that a large store is never held twice. Nothing keeps a view of it.
                store.resize((self.rings.places, *store.shape[1:]), refcheck=False)


def _complete(columns: Columns) -> Columns:
    if missing := [name for name in _REQUIRED if name not in columns]:
        raise TreadleError(f"Replay needs the columns {missing}; the batch has {sorted(columns)}.")
    return columns


def _describe(columns: Columns) -> set[tuple[Any, ...]]:
    return {(path, column.shape[1:], column.dtype) for path, column in leaves(columns)}


def _as_bytes(column: np.ndarray) -> np.ndarray:
    return column.reshape(len(column), -1).view(np.uint8)


@kernel
def _keep_if_equal(
    follows: np.ndarray,
    stream: np.ndarray,
    latest: np.ndarray,
    obs: np.ndarray,
    next_obs: np.ndarray,
    store: np.ndarray,
) -> None:
    for row in range(len(stream)):
        previous = next_obs[row - 1] if row and stream[row - 1] == stream[row] else store[latest[stream[row]]]
        for byte in range(len(previous)):
            follows[row] &= previous[byte] == obs[row, byte]
