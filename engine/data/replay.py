"""Replay: columns of transitions in one ring per environment."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import torch

from engine.data.batch import Batch, as_array, make_batch, to_arrays
from engine.data.blocks import BlockLedger
from engine.data.columns import Columns, form_of, leaves, map_columns, map_paths, put, select, take
from engine.data.layouts import stream_rows
from engine.data.memory import check_replay_fits
from engine.data.mirror import Mirror
from engine.data.observations import Observations, stored_bytes
from engine.data.priorities import PriorityTree
from engine.data.rings import Rings
from engine.data.sequences import Sequences
from engine.errors import ConfigError, TreadleError

_REQUIRED = ("obs", "next_obs", "reward", "terminated", "truncated")
_PRIORITY_FLOOR = 1e-6  # so that a row with no error can still be drawn


class ReplayBuffer:
    """Holds the latest `size` transitions, shared evenly between the environments of the first push.

    Each observation is stored once, in its own dtype, and so is each frame of a stack. Whatever goes in or comes out
    is a copy. Sampling is uniform until `prioritize` is called.
    """

    checkpoint_name = "replay"

    def __init__(self, size: int) -> None:
        if size < 1 or size != int(size):
            raise ConfigError(f"replay.size should be a whole number, 1 or more (got {size!r}).")
        self.size = int(size)
        self.rings = Rings(0, 1)
        self.sequences: Sequences | None = None
        self._observations = Observations(Columns(), {})
        self._mirror: Mirror | None = None
        self._columns = Columns()
        self._form: set[tuple[Any, ...]] = set()
        self._fitting: Hashable = None  # the form of the last rows that did
        self._tree: PriorityTree | None = None
        self._ledger = BlockLedger()
        self._written = np.zeros(0, bool)  # the slots that have been since the last state_dict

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
        return sum(column.nbytes for _, column in leaves(self._columns)) + self._observations.nbytes

    def prioritize(self, alpha: float) -> None:
        """From now on, draw each row in proportion to its priority ** alpha. Rows already stored start equal."""
        if self._tree is not None and self._tree.alpha == alpha:
            return
        check_replay_fits(self.size, Rings.ROW_BYTES + PriorityTree.ROW_BYTES, exact=False)
        self._tree = PriorityTree(self.size, alpha)
        self._tree.set_to_top(self._filled_slots())
        self._keep_starts(self._filled_slots())

    def cut_into(self, sequences: Sequences) -> None:
        """From now on, draw only the rows that start a sequence. Their priorities are those of the sequences."""
        if self.sequences not in (None, sequences):
            raise ConfigError("This replay buffer is already cut into other sequences. Give each sampler its own.")
        if len(self):
            _check_holds_a_sequence(sequences, self.size, len(self.rings.pushed))
        self.sequences = sequences
        self._keep_starts(self._filled_slots())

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
        """The slots of `count` random rows, or of the starts of as many sequences."""
        if not len(self):
            raise TreadleError("The replay buffer is empty. Push trajectories before sampling.")
        if self.sequences is not None and self._tree is None:
            starts = np.zeros(0, np.int64)
            while len(starts) < count:
                slots = self.rings.slots_at(rng.random(count * self.sequences.stride))
                starts = np.append(starts, slots[self.sequences.are_starts(self.rings, slots)])
            return starts[:count]
        fractions = rng.random(count)
        return self.rings.slots_at(fractions) if self._tree is None else self._tree.find(fractions)

    def gather(
        self, starts: np.ndarray, length: int | None = None, beta: float = 1.0, device: torch.device | None = None
    ) -> Columns:
        """The rows in these slots, or the windows that begin there. With a `device`, replay keeps a copy there."""
        slots, valid = (starts, None) if length is None else self.rings.windows(starts, length)
        # A sequence's priority is its start's, since the other rows have none.
        return self._rows_in(slots, valid, slots if self.sequences is None else _spread(starts, slots), beta, device)

    def gather_sequences(self, starts: np.ndarray, beta: float = 1.0, device: torch.device | None = None) -> Columns:
        """The windows of the sequences that start in these slots. Each row has its sequence's `row_id` and `weight`."""
        if self.sequences is None:
            raise TreadleError("This replay buffer has no sequences. Call cut_into(sequences).")
        slots, valid = self.sequences.windows(self.rings, starts)
        return self._rows_in(slots, valid, _spread(starts, slots), beta, device)

    def next_observations(self, slots: np.ndarray, key: str | None = None) -> Any:
        """`next_obs` of these rows; with a `key`, that part of it alone."""
        return self._observations.read(self.rings.successor[slots], key)

    def state_dict(self) -> dict[str, Any]:
        """Its large arrays are not copies, so save or load it before the next push."""
        if not len(self):
            return {"size": self.size}
        slots, offer = np.flatnonzero(self._written), self._ledger.offer
        self._written[:] = False
        places = np.concatenate([slots, self.rings.successor[slots]])
        state = {
            "size": self.size,
            "rings": self.rings.state_dict(self._ledger, slots),
            "columns": map_paths(lambda path, column: offer(path, column, slots), self._columns, ("columns",)),
            **self._observations.state_dict(self._ledger, places),
        }
        if self._tree is not None:
            masses = self._tree.masses
            state.update(
                alpha=self._tree.alpha, masses=offer("masses", masses, np.append(np.flatnonzero(masses), slots))
            )
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["size"] != self.size:
            raise ConfigError(f"The replay was saved with replay.size={state['size']}, which cannot change. Set that.")
        alpha = state.get("alpha", self._tree and self._tree.alpha)
        self.rings, self._columns, self._tree = Rings(0, 1), Columns(), None
        self._observations, self._ledger, self._mirror = Observations(Columns(), {}), BlockLedger(), None
        if "rings" in state:
            self.rings = Rings(self.size, len(state["rings"]["pushed"]))
            self.rings.load_state_dict(self._ledger, state["rings"])
            self._columns = map_paths(self._ledger.adopt, state["columns"], ("columns",))
            self._observations = Observations.loaded(self._ledger, state)
            self._note_form()
            self._observations.make_room(self.rings.places)
        if "masses" in state:
            self._tree = PriorityTree(self.size, alpha)
            self._tree.restore(self._ledger.adopt("masses", state["masses"]))
        elif alpha is not None:
            self.prioritize(alpha)

    def _rows_in(
        self, slots: np.ndarray, valid: np.ndarray | None, ranked: np.ndarray, beta: float, device: torch.device | None
    ) -> Columns:
        """`ranked` are the slots whose priorities stand for these."""
        taken: Callable[[Any, Any], Any] = take
        read = self._observations.read
        if device is not None:
            self._mirror = self._mirror or Mirror(device)
            taken = self._mirror.take
        rows = taken(self._columns, slots)
        rows["obs"], rows["next_obs"] = read(slots, None, taken), read(self.rings.successor[slots], None, taken)
        if valid is not None:
            rows["valid"] = valid
        if self._tree is not None:
            rows["row_id"], rows["weight"] = self.rings.row_ids(ranked), self._tree.weights(ranked, beta)
        return rows

    def _filled_slots(self) -> np.ndarray:
        return self.rings.slots_at((np.arange(len(self)) + 0.5) / max(len(self), 1))

    def _keep_starts(self, slots: np.ndarray) -> None:
        if self._tree is not None and self.sequences is not None:
            self._tree.clear(slots[~self.sequences.are_starts(self.rings, slots)])

    def _store(self, rows: Columns, stream: np.ndarray, streams: int) -> None:
        if not len(stream):
            return
        rows.pop("valid", None)
        priorities, restarted = rows.pop("priority", None), rows.pop("restarted", np.False_)
        if not len(self):
            self._allocate(rows, streams)
        self._check_fits(rows, streams)
        rows["obs"], next_obs = self._observations.encoded(rows["obs"], rows.pop("next_obs"))
        follows = self._observations.follows(rows["obs"], next_obs, stream, self.rings.latest_places())
        ends = (rows["terminated"] | rows["truncated"]).astype(bool, copy=False)
        slots = self.rings.append(stream, follows & ~restarted, ends)
        self._observations.make_room(self.rings.places)
        if len(slots) > self.rings.capacity[-1]:  # the push may have gone right round a ring
            kept = len(slots) - 1 - np.unique(slots[::-1], return_index=True)[1]
            slots, rows, next_obs = slots[kept], take(rows, kept), take(next_obs, kept)
            priorities = None if priorities is None else priorities[kept]
        successors = self.rings.successor[slots]
        self._observations.write(successors, next_obs)
        self._observations.write(slots, rows["obs"])
        put(self._columns, slots, rows)
        if self._mirror is not None:
            self._mirror.refresh(self._columns, slots)
            self._observations.refresh(self._mirror, np.union1d(slots, successors))
        self._written[slots] = True
        if self._tree is not None and priorities is None:
            # A sequence that has grown is as new as its latest rows.
            self._tree.set_to_top(slots if self.sequences is None else self.sequences.covering(self.rings, slots))
        elif self._tree is not None:
            self.update_priorities(self.rings.row_ids(slots), priorities)
        self._keep_starts(slots)

    def _allocate(self, rows: Columns, streams: int) -> None:
        if self.size < streams:
            raise ConfigError(f"replay.size is {self.size}, too small for {streams} environments. Raise it.")
        if self.sequences is not None:
            _check_holds_a_sequence(self.sequences, self.size, streams)
        others = Columns(rows)
        observed = others.pop("obs"), others.pop("next_obs")
        row_bytes = sum(column[:1].nbytes for _, column in leaves(others)) + stored_bytes(*observed)
        check_replay_fits(self.size, row_bytes + Rings.ROW_BYTES + PriorityTree.ROW_BYTES * self.prioritized)
        self.rings = Rings(self.size, streams)
        self._columns = map_columns(lambda column: np.zeros((self.size, *column.shape[1:]), column.dtype), others)
        self._observations = Observations.like(*observed, self.size)
        self._note_form()

    def _note_form(self) -> None:
        obs = self._observations.read(np.zeros(1, np.int64))
        self._form = _describe(Columns(self._columns, obs=obs, next_obs=obs))
        self._written, self._fitting = np.zeros(self.size, bool), None

    def _check_fits(self, rows: Columns, streams: int) -> None:
        if streams != len(self.rings.pushed):
            raise TreadleError(f"Replay was set up for {len(self.rings.pushed)} environments, but got {streams}.")
        if (form := form_of(rows)) != self._fitting and (mismatches := _describe(rows) ^ self._form):
            differing = sorted({".".join(path) for path, *_ in mismatches})
            raise TreadleError(f"The columns {differing} differ from the first push in presence, shape or dtype.")
        self._fitting = form


def _complete(columns: Columns) -> Columns:
    if missing := [name for name in _REQUIRED if name not in columns]:
        raise TreadleError(f"Replay needs the columns {missing}; the batch has {sorted(columns)}.")
    return columns


def _check_holds_a_sequence(sequences: Sequences, size: int, streams: int) -> None:
    if size // streams < sequences.length:
        raise ConfigError(
            f"replay.size is {size}, too small to hold a sequence of {sequences.length} rows for each of {streams} "
            "environments. Raise it, or lower policy.sequence.length."
        )


def _spread(starts: np.ndarray, slots: np.ndarray) -> np.ndarray:
    """Each window's start, once for each of its slots."""
    return starts.repeat(slots[0].size).reshape(slots.shape)


def _describe(columns: Columns) -> set[tuple[Any, ...]]:
    return {(path, column.shape[1:], column.dtype) for path, column in leaves(columns)}
