"""Replay: columns of transitions in one ring per environment."""

from collections.abc import Hashable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from engine.data.batch import Batch, as_array, make_batch, to_tensors
from engine.data.blocks import BlockLedger
from engine.data.columns import Columns, form_of, leaves, map_columns, map_paths, merge_axes, put, select, take
from engine.data.layouts import stream_rows, valid_of
from engine.data.memory import check_replay_fits
from engine.data.transfers import array_dtype, device_of, indexable, opened, to_device, to_host
from engine.envs.kept_info import INFO
from engine.errors import ConfigError, TreadleError
from engine.replay.device_cache import DeviceCache, Rows
from engine.replay.observations import Observations, follows_on_device, stacking_axes, stored_bytes
from engine.replay.priorities import PriorityTree
from engine.replay.rings import Rings
from engine.replay.sequences import Sequences

_REQUIRED = ("obs", "next_obs", "reward", "terminated", "truncated")
_NOT_STORED = ("valid", "priority", "restarted")
_PRIORITY_FLOOR = 1e-6  # so that a row with no error can still be drawn

Windows = tuple[np.ndarray, np.ndarray | None, np.ndarray]  # slots, `valid`, and the slots whose priorities they have


class ReplayBuffer:
    """Holds the latest `size` transitions, shared evenly between the environments of the first push.

    Each observation is stored once, in its own dtype, and so is each frame of a stack. Whatever goes in or comes out
    is a copy. Sampling is uniform until `prioritize` is called.

    After `keep_on`, a device holds the observations and the other columns that have several numbers in a row. Those
    with one, such as rewards and flags, stay on the host, where n-step sums and HER work on them.
    """

    checkpoint_name = "replay"

    def __init__(self, size: int) -> None:
        if size < 1 or size != int(size):
            raise ConfigError(f"replay.size should be a whole number, 1 or more (got {size!r}).")
        self.size = int(size)
        self.rings = Rings(0, 1)
        self.sequences: Sequences | None = None
        self._observations = Observations(Columns(), {})
        self.device: torch.device | None = None
        self._device_cache: DeviceCache | None = None
        self._dtypes: Mapping[tuple[str, ...], np.dtype] = {}  # of the observations' parts, if not the first push's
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

    def keep_on(self, device: torch.device) -> None:
        """From now on, `take` reads on this device, and observations that are pushed there stay there."""
        if device != self.device:
            self._catch_up()
            self.device, self._device_cache = device, None
            if len(self):
                self._make_mirror()

    def store_as(self, dtypes: Mapping[tuple[str, ...], np.dtype]) -> None:
        """Hold each part of an observation in its space's dtype, which a device may have widened or narrowed."""
        self._dtypes = dtypes

    def push(self, trajectories: Any) -> None:
        """Store the valid rows of a [T, envs] fragment, or [T] rows of one environment.

        A `priority` column sets the rows' priorities; without one they take the highest in the buffer. A fragment
        that holds only some of the environments numbers its own in `stream`, and gives their total in `streams`.
        """
        columns = self._with_info_as_stored(_complete(opened(trajectories)))
        if columns["reward"].ndim == 1:
            columns = select(columns, np.s_[:, None])
        numbers, (steps, streams) = None, columns["reward"].shape[:2]
        if not steps:
            return
        if "stream" in columns:
            numbers, streams = as_array(columns.pop("stream"))[0], int(columns.pop("streams")[0, 0])
        if device_of(columns) is not None:
            # Frames are found by their checksums, which only the host can work out.
            if self.device and device_of(columns["obs"]) and not self._observations.shares_frames:
                self._store_on_device(columns, numbers, streams)
                return
            columns = to_host(columns)
        rows, env = stream_rows(columns, time_axis=0, copy=self._observations.shares_frames or not len(self))
        self._store(rows, env if numbers is None else numbers[env], streams)

    def push_episodes(self, episodes: Any) -> None:
        """Store padded [episodes, T] episodes, one after another in a single ring."""
        rows, episode = stream_rows(self._with_info_as_stored(_complete(to_host(episodes))), time_axis=1)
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
        """The rows in these slots, or the windows that begin there. With a `device`, replay is kept there."""
        return self._read(self._windows(starts, length), beta, device)

    def gather_sequences(self, starts: np.ndarray, beta: float = 1.0, device: torch.device | None = None) -> Columns:
        """The windows of the sequences that start in these slots. Each row has its sequence's `row_id` and `weight`."""
        if self.sequences is None:
            raise TreadleError("This replay buffer has no sequences. Call cut_into(sequences).")
        slots, valid = self.sequences.windows(self.rings, starts)
        return self._read((slots, valid, _spread(starts, slots)), beta, device)

    def next_observations(self, slots: np.ndarray, key: str | None = None) -> Any:
        """`next_obs` of these rows; with a `key`, that part of it alone."""
        self._catch_up()
        return self._observations.read(self.rings.successor[slots], key)

    def locate(self, starts: np.ndarray, length: int | None = None, beta: float = 1.0) -> Columns:
        """As `gather`, with `Rows` for what a device would hold. Add others to them, and `take` all at once."""
        return self._located(self._windows(starts, length), beta)

    def locate_rows(self, slots: np.ndarray) -> Columns:
        """As `locate`, for any stored rows, and with nothing of their priorities."""
        rows = Columns()
        for name, column in self._columns.items():
            rows[name] = map_columns(partial(Rows, numbers=slots), column) if _is_wide(column) else take(column, slots)
        rows["obs"], rows["next_obs"] = self._observations.locate(slots), self.locate_next(slots)
        return rows

    def locate_next(self, slots: np.ndarray, key: str | None = None) -> Any:
        """As `next_observations`, as `Rows`."""
        return self._observations.locate(self.rings.successor[slots], key)

    def take(self, located: Any, on_host: bool = False) -> Any:
        """These columns with their `Rows` read: on the device that replay is kept on, if there is one."""
        if self._device_cache is not None and not on_host:
            return self._device_cache.take(located)
        self._catch_up()
        return map_columns(lambda column: column.on_host() if type(column) is Rows else column, located)

    def state_dict(self) -> dict[str, Any]:
        """Its large arrays are not copies, so save or load it before the next push."""
        if not len(self):
            return {"size": self.size}
        self._catch_up()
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
        self._observations, self._ledger, self._device_cache = Observations(Columns(), {}), BlockLedger(), None
        if "rings" in state:
            self.rings = Rings(self.size, len(state["rings"]["pushed"]))
            self.rings.load_state_dict(self._ledger, state["rings"])
            self._columns = map_paths(self._ledger.adopt, state["columns"], ("columns",))
            self._observations = Observations.loaded(self._ledger, state)
            self._note_form()
            self._observations.make_room(self.rings.places)
            self._make_mirror()
        if "masses" in state:
            self._tree = PriorityTree(self.size, alpha)
            self._tree.restore(self._ledger.adopt("masses", state["masses"]))
        elif alpha is not None:
            self.prioritize(alpha)

    def _windows(self, starts: np.ndarray, length: int | None) -> Windows:
        slots, valid = (starts, None) if length is None else self.rings.windows(starts, length)
        # A sequence's priority is its start's, since the other rows have none.
        return slots, valid, slots if self.sequences is None else _spread(starts, slots)

    def _read(self, windows: Windows, beta: float, device: torch.device | None) -> Columns:
        if device is not None:
            self.keep_on(device)
            return self.take(self._located(windows, beta))
        self._catch_up()
        slots, read = windows[0], self._observations.read
        rows = take(self._columns, slots)
        rows["obs"], rows["next_obs"] = read(slots), read(self.rings.successor[slots])
        return self._marked(rows, windows, beta)

    def _located(self, windows: Windows, beta: float) -> Columns:
        return self._marked(self.locate_rows(windows[0]), windows, beta)

    def _marked(self, rows: Columns, windows: Windows, beta: float) -> Columns:
        _, valid, ranked = windows
        if valid is not None:
            rows["valid"] = valid
        if self._tree is not None:
            rows["row_id"], rows["weight"] = self.rings.row_ids(ranked), self._tree.weights(ranked, beta)
        return rows

    def _wide_columns(self) -> Columns:
        return Columns({name: column for name, column in self._columns.items() if _is_wide(column)})

    def _make_mirror(self) -> None:
        self._device_cache = None  # which frees its memory first
        if self.device is not None:
            wide = [array for _, array in leaves(self._wide_columns())]
            self._device_cache = DeviceCache(self.device, wide, self._observations.stores)
            if len(self):
                self._device_cache.fill()

    def _catch_up(self) -> None:
        """Before the host's arrays are read."""
        if self._device_cache is not None:
            self._device_cache.fetch()

    def _filled_slots(self) -> np.ndarray:
        return self.rings.slots_at((np.arange(len(self)) + 0.5) / max(len(self), 1))

    def _keep_starts(self, slots: np.ndarray) -> None:
        if self._tree is not None and self.sequences is not None:
            self._tree.clear(slots[~self.sequences.are_starts(self.rings, slots)])

    def _with_info_as_stored(self, columns: Columns) -> Columns:
        """Rows from a dataset, or from a run that kept no info, can share a replay with rows that have it."""
        if INFO in self._columns and INFO not in columns:
            columns[INFO] = np.zeros((*columns["reward"].shape, self._columns[INFO].shape[1]), np.uint8)
        elif INFO in columns and INFO not in self._columns and len(self):
            del columns[INFO]
        return columns

    def _store(self, rows: Columns, stream: np.ndarray, streams: int) -> None:
        if not len(stream):
            return
        rows.pop("valid", None)
        priorities, restarted = rows.pop("priority", None), rows.pop("restarted", None)
        if not (len(self) and streams == len(self.rings.pushed) and form_of(rows) == self._fitting):
            if self._dtypes:
                self._convert_observations(rows)
            if not len(self):
                self._allocate(rows, streams, stacking_axes(rows["obs"], rows["next_obs"]))
            self._check_fits(rows, streams)
        self._catch_up()
        rows["obs"], rows["next_obs"] = self._observations.encoded(rows["obs"], rows["next_obs"])
        follows = self._observations.follows(rows["obs"], rows["next_obs"], stream, self.rings.latest_places())
        if priorities is not None:
            rows["priority"] = priorities
        slots, rows = self._append(rows, stream, follows if restarted is None else follows & ~restarted)
        successors = self.rings.successor[slots]
        self._observations.write(_as_slice(successors) if len(slots) == 1 else successors, rows["next_obs"])
        index = _as_slice(slots) if streams == 1 and slots[0] <= slots[-1] else slots
        self._observations.write(index, rows["obs"])
        put(self._columns, index, rows)
        if self._device_cache is not None:
            wide = [Rows(array, slots) for _, array in leaves(self._wide_columns())]
            self._device_cache.refresh([*wide, *self._observations.written(np.union1d(slots, successors))])
        self._rank_new(slots, rows.get("priority"))

    def _store_on_device(self, fragment: Columns, numbers: np.ndarray | None, streams: int) -> None:
        """Only the columns with one number in a row cross to the host, in one copy."""
        example = Columns({k: map_columns(_blank_row, v) for k, v in fragment.items() if k not in _NOT_STORED})
        if self._dtypes:
            self._convert_observations(example)
        if not len(self):
            self._allocate(example, streams, {})
        self._check_fits(example, streams)
        device_cache, stored = self._device_cache, self._wide_columns()
        assert device_cache is not None
        wide = to_tensors({name: fragment.pop(name) for name in ("obs", "next_obs", *stored)})
        wide = to_device(map_columns(indexable, wide), device_cache.device)
        numbers = np.arange(streams) if numbers is None else numbers
        latest = device_cache.take(self._observations.locate(self.rings.latest_places()[numbers]))
        narrow = to_host(Columns(fragment, _follows=follows_on_device(wide["obs"], wide["next_obs"], latest)))
        valid = valid_of(narrow)
        narrow["_follows"][1:] &= valid[:-1]  # an invalid row's next_obs is not stored, so it cannot be shared
        rows, env = stream_rows(Columns(narrow, _source=np.arange(valid.size).reshape(valid.shape)), time_axis=0)
        if len(env):
            slots, rows = self._append(rows, numbers[env], rows["_follows"] & ~rows.get("restarted", np.False_))
            put({name: column for name, column in self._columns.items() if name not in stored}, slots, rows)
            device_cache.put(self._writes(slots, merge_axes(wide), rows["_source"]))
            self._rank_new(slots, rows.get("priority"))

    def _writes(self, slots: np.ndarray, wide: Columns, sources: np.ndarray) -> Iterator[tuple[Rows, Any, np.ndarray]]:
        """What `DeviceCache.put` needs to store these rows of the `wide` columns."""
        successors, values = self.rings.successor[slots], dict(leaves(wide))
        spare = successors >= self.size  # any other next_obs is the following row's obs
        places = map_columns(partial(Rows, numbers=slots), self._wide_columns())
        places.update(obs=self._observations.locate(slots), next_obs=self._observations.locate(successors[spare]))
        for path, rows in leaves(places):
            yield rows, values[path], sources[spare] if path[0] == "next_obs" else sources

    def _convert_observations(self, rows: Columns) -> None:
        for name in ("obs", "next_obs"):
            rows[name] = map_paths(lambda path, part: part.astype(self._dtypes[path], copy=False), rows[name])

    def _append(self, rows: Columns, stream: np.ndarray, follows: np.ndarray) -> tuple[np.ndarray, Columns]:
        """Give the rows their slots. Returns the slots and rows that are to be written."""
        slots = self.rings.append(stream, follows, (rows["terminated"] | rows["truncated"]).astype(bool, copy=False))
        self._observations.make_room(self.rings.places)
        if self._device_cache is not None:
            self._device_cache.follow(self._observations.stores)
        if len(slots) > self.rings.capacity[-1]:  # the push may have gone right round a ring
            kept = len(slots) - 1 - np.unique(slots[::-1], return_index=True)[1]
            slots, rows = slots[kept], take(rows, kept)
        self._written[slots] = True
        return slots, rows

    def _rank_new(self, slots: np.ndarray, priorities: np.ndarray | None) -> None:
        if self._tree is not None and priorities is None:
            # A sequence that has grown is as new as its latest rows.
            self._tree.set_to_top(slots if self.sequences is None else self.sequences.covering(self.rings, slots))
        elif self._tree is not None:
            self.update_priorities(self.rings.row_ids(slots), priorities)
        self._keep_starts(slots)

    def _allocate(self, rows: Columns, streams: int, stacked: Mapping[tuple[str, ...], int]) -> None:
        if self.size < streams:
            raise ConfigError(f"replay.size is {self.size}, too small for {streams} environments. Raise it.")
        if self.sequences is not None:
            _check_holds_a_sequence(self.sequences, self.size, streams)
        others = Columns(rows)
        obs, _ = others.pop("obs"), others.pop("next_obs")
        row_bytes = sum(column[:1].nbytes for _, column in leaves(others)) + stored_bytes(obs, stacked)
        check_replay_fits(self.size, row_bytes + Rings.ROW_BYTES + PriorityTree.ROW_BYTES * self.prioritized)
        self.rings = Rings(self.size, streams)
        self._columns = map_columns(lambda column: np.zeros((self.size, *column.shape[1:]), column.dtype), others)
        self._observations = Observations.like(obs, stacked, self.size)
        self._note_form()
        self._make_mirror()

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


def _as_slice(consecutive: np.ndarray) -> slice:
    """NumPy writes through one several times as fast."""
    first = consecutive.item(0)
    return slice(first, first + len(consecutive))


def _is_wide(stored: Any) -> bool:
    return isinstance(stored, dict) or stored.ndim > 1


def _blank_row(column: np.ndarray | torch.Tensor) -> np.ndarray:
    """One row on the host, of the shape and dtype that this [T, envs] column's have."""
    dtype = column.dtype if isinstance(column, np.ndarray) else array_dtype(column.dtype)
    return np.zeros((1, *column.shape[2:]), dtype)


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
