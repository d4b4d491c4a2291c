"""Minari's datasets, through its storage class alone: the classes above that download, and build environments."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space

from engine.data.columns import Columns, concatenate, leaves, select
from engine.datasets.validation import Fitter
from engine.envs.spaces import parts_of
from engine.errors import TreadleError
from engine.extras import import_extra

DATA_FOLDER, METADATA_FILE = "data", "metadata.json"
_FILES = (METADATA_FILE, "main_data.hdf5")


def is_dataset_id(name: str) -> bool:
    return bool(re.fullmatch(r"([-\w]+/)*[-\w]+-v\d+", name))


def storage_class(needed_by: str) -> Any:
    for module in ("h5py", "PIL"):
        import_extra(module, needed_by, "minari")
    return import_extra("minari.dataset.minari_storage", needed_by, "minari").MinariStorage


def local_folder(dataset_id: str) -> Path:
    """Where Minari keeps the dataset with this id, or the root of them all for an empty one."""
    paths = import_extra("minari.storage.datasets_root_dir", "A Minari dataset", "minari")
    return Path(paths.get_dataset_path(dataset_id))


def data_folder(path: Path) -> Path | None:
    """The folder with the files, given the dataset's folder, that one, or one of its files."""
    places = [path.parent] if path.name in _FILES else [path / DATA_FOLDER, path]
    return next((place for place in places if (place / METADATA_FILE).is_file()), None)


class MinariReader:
    """`arrays` has every episode's rows, one after another, by Minari's keys. Tuples are keyed by position."""

    def __init__(self, folder: Path, source: str) -> None:
        kind, self._fitter = storage_class(f"The dataset {source}"), Fitter(source)
        with self._reading():
            if not {"observation_space", "action_space"} <= kind.read_raw_metadata(folder).keys():
                self._fitter.refuse(
                    f"{METADATA_FILE} lacks its spaces, and Minari would run the code that env_spec names to learn "
                    "them. If you trust it, save it again with Minari"
                )
            storage = kind.read(folder)
            self.observation_space, self.action_space = storage.observation_space, storage.action_space
            for space in (self.observation_space, self.action_space):
                parts_of(space)  # which refuses one that Treadle cannot hold
            episodes = [self._split(each) for each in storage.get_episodes(range(storage.total_episodes))]
            if not any(lengths := [len(episode.rewards) for episode in episodes]):
                self._fitter.refuse("there are no rows")
            self.arrays = concatenate([episode for episode in episodes if len(episode.rewards)])
        self._starts = np.cumsum([0, *lengths])
        self.fitter = Fitter(source, self._place)

    def rows(self, observation_space: Space, action_space: Space) -> Columns:
        arrays, fitter = self.arrays, self.fitter
        terminated = fitter.flags("terminations", arrays.terminations)
        ends = terminated | fitter.flags("truncations", arrays.truncations)
        ends[self._starts[1:] - 1] = True  # an episode may end with neither flag
        obs = fitter.observations("observations", arrays.observations, observation_space)
        following = Fitter(fitter.source, lambda row: self._place(row, 1))
        return Columns(
            obs=obs,
            action=fitter.actions("actions", arrays.actions, action_space),
            reward=fitter.rewards("rewards", arrays.rewards),
            next_obs=following.observations("observations", arrays.next_observations, observation_space, ends),
            terminated=terminated,
            truncated=ends & ~terminated,
            complete=np.ones(len(ends), bool),
        )

    def _split(self, episode: Mapping[str, Any]) -> Columns:
        keys = ("observations", "actions", "rewards", "terminations", "truncations")
        arrays = Columns({key: _by_name(episode[key]) for key in keys})
        steps = len(arrays.rewards)
        for path, values in leaves(arrays):
            if len(values) != (wanted := steps + (path[0] == "observations")):
                self._fitter.refuse(
                    f"in episode {episode['id']}, `{'/'.join(path)}` has {len(values)} rows where {steps} rewards "
                    f"need {wanted}, so row {min(len(values), wanted)} is not whole"
                )
        obs = arrays.observations
        return Columns(arrays, observations=select(obs, np.s_[:-1]), next_observations=select(obs, np.s_[1:]))

    def _place(self, row: int, shift: int = 0) -> str:
        episode = int(np.searchsorted(self._starts, row, side="right")) - 1
        return f"row {row - self._starts[episode] + shift} of episode {episode}"

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except TreadleError:
            raise
        except (OSError, ValueError, LookupError, TypeError, AssertionError, ImportError) as error:
            self._fitter.refuse(f"Minari cannot read it ({type(error).__name__}: {error})")


def _by_name(values: Any) -> Any:
    if isinstance(values, tuple):
        values = {str(index): part for index, part in enumerate(values)}
    if isinstance(values, dict):
        return Columns({name: _by_name(part) for name, part in values.items()})
    return np.asarray(values)
