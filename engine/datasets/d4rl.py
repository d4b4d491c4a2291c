"""`.npz` and HDF5 files with D4RL's keys: every episode's rows, one after another."""

import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, is_zipfile

import numpy as np
from gymnasium import Space

from engine.data.columns import Columns, leaves, map_columns, put, row_count, select, take
from engine.datasets.validation import Fitter
from engine.errors import TreadleError, did_you_mean
from engine.extras import import_extra
from engine.notices import log

SUFFIXES = (".npz", ".hdf5", ".h5", ".hdf")
_REQUIRED = ("observations", "actions", "rewards", "terminals")
_OPTIONAL = ("next_observations", "timeouts")
_USUAL_LIMIT = 200  # steps, the shortest among Gymnasium's control tasks
# What other libraries call the optional ones. Passing over these would lose episodes' ends without a word.
_OTHER_NAMES = {"next_obs": "next_observations", "truncations": "timeouts", "truncated": "timeouts"}


def read_arrays(path: Path, fitter: Fitter, needs_rewards: bool) -> Columns:
    """The file's arrays by D4RL's keys, checked to be finite and to have one length."""
    try:
        arrays, others = _read_npz(path, fitter) if path.suffix.lower() == ".npz" else _read_hdf5(path, fitter)
    except TreadleError:
        raise
    except (OSError, ValueError, KeyError, EOFError, BadZipFile, zlib.error) as error:
        fitter.refuse(f"the file cannot be read ({error})")
    for key in _REQUIRED:
        if key not in arrays and (needs_rewards or key != "rewards"):
            known = ", ".join([*arrays, *others]) or "none"
            fitter.refuse(f"there is no `{key}`.{did_you_mean(key, others)} The file's keys are: {known}")
    for name in others:
        meant = _OTHER_NAMES.get(name.lower()) or next((k for k in _OPTIONAL if name.lower() in (k, k[:-1])), None)
        if meant is not None and meant not in arrays:
            fitter.refuse(f"`{name}` would not be read. Call it `{meant}`")
    for keys, values in leaves(arrays):
        fitter.numbers("/".join(keys), values)
    _check_lengths(_with_last_observation_apart(arrays), fitter)
    return arrays


def rows_of(
    arrays: Columns, observation_space: Space, action_space: Space, fitter: Fitter, cuts: bool, limit: int | None
) -> Columns:
    """If it `cuts`, a file that does not show its truncations gets them from the environment's time `limit`."""
    terminated = fitter.flags("terminals", arrays.terminals)
    count = len(terminated)
    ends = terminated | (fitter.flags("timeouts", arrays.timeouts) if "timeouts" in arrays else False)
    ends[-1] = True
    if cuts and not arrays.keys() & _OPTIONAL:
        _cut_at_limit(ends, limit, fitter.source)
    if "timeouts" not in arrays:
        _name_limits_as_terminals(terminated, limit, fitter.source)
    obs = fitter.observations("observations", arrays.observations, observation_space)
    if "next_observations" in arrays:
        # Nothing acts on an episode's last observation, so that may lie outside the space.
        next_obs = fitter.observations("next_observations", arrays.next_observations, observation_space, ends)
        follows = _same(select(next_obs, np.s_[:-1]), select(obs, np.s_[1:]), _precision(arrays))
        if len(breaks := np.flatnonzero(~follows & ~ends[:-1])):
            log.warning(
                f"In {len(breaks):,} of {count:,} rows, from row {breaks[0]}, `next_observations` is not the next "
                "row's observation, though no flag is set. Each is taken to end an episode, as a time limit would."
            )
        ends[breaks] = True
        put(next_obs, ~ends, take(obs, np.flatnonzero(~ends) + 1))  # to the bit, which is how replay joins rows
        complete = np.ones(count, bool)
    else:
        next_obs, complete = take(obs, np.arange(count) + ~ends), terminated | ~ends
    return Columns(
        obs=obs,
        action=fitter.actions("actions", arrays.actions, action_space),
        reward=fitter.rewards("rewards", arrays.get("rewards", np.zeros(count))),
        next_obs=next_obs,
        terminated=terminated,
        truncated=ends & ~terminated,
        complete=complete,
    )


def _cut_at_limit(ends: np.ndarray, limit: int | None, source: str) -> None:
    """As D4RL's own readers do. This changes `ends`."""
    lasts = np.flatnonzero(ends)
    if limit is None:
        if len(lasts) == 1 and len(ends) > _USUAL_LIMIT:
            log.warning(
                f"{source} has no `timeouts`, and no time limit is known, so its {len(ends):,} rows are one episode. "
                "If they are not, add `timeouts`, or set env.id."
            )
        return
    for first, last in zip(np.append(0, lasts[:-1] + 1), lasts, strict=True):
        ends[first + limit - 1 : last : limit] = True
    if cut := np.count_nonzero(ends) - len(lasts):
        log.warning(
            f"{source} has no `timeouts`, so {cut:,} episodes are cut at the environment's time limit of {limit:,} "
            "steps. If it was recorded under another, add `timeouts`, or set data.cut_at_time_limit=false."
        )


def _name_limits_as_terminals(terminated: np.ndarray, limit: int | None, source: str) -> None:
    """Old files have one flag, `done`, for both kinds of end."""
    if count := np.count_nonzero(np.diff(np.flatnonzero(terminated), prepend=-1) == limit):
        log.warning(
            f"{source} has no `timeouts`, and {count:,} of its episodes have `terminals` at the time limit of "
            f"{limit:,} steps. Nothing is bootstrapped there. If they were cut off, move those flags to `timeouts`."
        )


def _precision(arrays: Columns) -> float:
    """The relative error that saving observations and their successors, maybe in different dtypes, can leave."""
    dtypes = {values.dtype for key in ("observations", "next_observations") for _, values in leaves(arrays[key])}
    return float(np.finfo(np.float16 if np.dtype(np.float16) in dtypes and len(dtypes) > 1 else np.float32).eps)


def _same(one: Any, other: Any, precision: float) -> np.ndarray:
    """For each row."""

    def equal(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        close = np.isclose(left, right, rtol=precision, atol=2e-6) if left.dtype.kind == "f" else left == right
        return close.all(axis=tuple(range(1, left.ndim)))

    return np.all([each for _, each in leaves(map_columns(equal, one, other))], axis=0)


def _with_last_observation_apart(arrays: Columns) -> Columns:
    """A file of one episode may hold its last observation as one more row. This changes `arrays`."""
    is_one_episode = not any(np.any(arrays[key][:-1]) for key in ("terminals", "timeouts") if key in arrays)
    has_one_more = row_count(arrays.observations) == row_count(arrays.actions) + 1 == row_count(arrays.terminals) + 1
    if is_one_episode and has_one_more and "next_observations" not in arrays:
        obs = arrays.observations
        arrays.update(observations=select(obs, np.s_[:-1]), next_observations=map_columns(lambda o: o[1:].copy(), obs))
    return arrays


def _check_lengths(arrays: Columns, fitter: Fitter) -> None:
    lengths = {"/".join(keys): len(values) for keys, values in leaves(arrays)}
    usual = max(lengths.values(), key=list(lengths.values()).count)
    for key, length in lengths.items():
        if length != usual:
            other = next(name for name, each in lengths.items() if each == usual)
            fitter.refuse(
                f"`{key}` has {length} rows and `{other}` has {usual}, so row {min(length, usual)} is not whole"
            )
    if not usual:
        fitter.refuse("there are no rows")


def _read_npz(path: Path, fitter: Fitter) -> tuple[Columns, list[str]]:
    if not is_zipfile(path):
        fitter.refuse("this is not an .npz archive. Write it with numpy.savez")

    def read(key: str) -> Any:
        try:
            return file[key]
        except ValueError as error:
            if "allow_pickle" not in str(error):
                raise
            fitter.refuse(f"`{key}` holds pickled objects, which are never opened. Save it as one array of numbers")

    with np.load(path, allow_pickle=False) as file:
        return _chosen(file, read)


def _read_hdf5(path: Path, fitter: Fitter) -> tuple[Columns, list[str]]:
    h5py = import_extra("h5py", f"The dataset {path}", "minari")

    def read(key: str) -> Any:
        node = file[key]
        if isinstance(node, h5py.Dataset):
            return node[()]
        if not (len(node) and key.partition("/")[0].endswith(("observations", "actions"))):
            fitter.refuse(f"`{key}` is a group, and should be an array")
        return Columns({name: read(f"{key}/{name}") for name in node})

    with h5py.File(path, "r") as file:
        return _chosen(file, read)


def _chosen(file: Mapping[str, Any], read: Callable[[str], Any]) -> tuple[Columns, list[str]]:
    """What the file has of D4RL's keys, and the names of its other ones, which are not opened."""
    arrays = Columns({key: read(key) for key in (*_REQUIRED, *_OPTIONAL) if key in file})
    return arrays, [name for name in file if name not in arrays]
