"""`load_dataset`: from `data.source` to checked rows."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from gymnasium import Space

from engine.config.data_settings import DataSettings
from engine.datasets import d4rl
from engine.datasets.dataset import Dataset
from engine.datasets.minari_format import MinariReader, data_folder, is_dataset_id, local_folder
from engine.datasets.spaces import check_alike, inferred_action_space, inferred_observation_space, stated_space
from engine.datasets.validation import Fitter
from engine.envs.layers import time_limit
from engine.envs.make import Envs
from engine.envs.spaces import HasSpaces
from engine.errors import ConfigError, did_you_mean

_KINDS = "a Minari dataset's id or folder, or an .npz or HDF5 file"
_INFERRED = {"observation": inferred_observation_space, "action": inferred_action_space}


def load_dataset(
    data: str | os.PathLike[str] | Mapping[str, Any], envs: HasSpaces | None = None, *, needs_rewards: bool = True
) -> Dataset:
    """Read a Minari dataset that is on this machine, or an `.npz` or HDF5 file with D4RL's keys.

    Args:
        data: An id or a path, or the `data` group of a config.
        envs: Anything with an `observation_space` and an `action_space`, which the data must fit. Without it the
            spaces are Minari's, or are inferred from the arrays. Those that the `data` group states come first.
        needs_rewards: If false, a file may lack `rewards`, which are then 0.
    """
    settings = DataSettings.check(data if isinstance(data, Mapping) else {"source": data}, "data")
    if (source := settings.source) is None:
        raise ConfigError(f"data.source is not set. Give it {_KINDS}.")
    path, reader = _locate(source), None
    rows_in: Callable[[Space, Space], Any]
    if (folder := data_folder(path)) is not None:
        reader = MinariReader(folder, source)
        arrays, fitter, rows_in = reader.arrays, reader.fitter, reader.rows
    elif path.suffix.lower() in d4rl.SUFFIXES and path.is_file():
        fitter = Fitter(source)
        arrays = d4rl.read_arrays(path, fitter, needs_rewards)
        limit = envs.time_limit if isinstance(envs, Envs) else time_limit(envs)
        rows_in = partial(d4rl.rows_of, arrays, fitter=fitter, cuts=settings.cut_at_time_limit, limit=limit)
    else:
        raise ConfigError(f"The dataset {source} should be {_KINDS} ({', '.join(d4rl.SUFFIXES)}).")
    observation_space, action_space = (_space(kind, arrays[f"{kind}s"], settings, reader, envs) for kind in _INFERRED)
    rows = rows_in(observation_space, action_space)
    fitter.check_masks(rows, observation_space, action_space)
    return Dataset(source, observation_space, action_space, rows)


def _space(
    kind: str, values: Any, settings: DataSettings, reader: MinariReader | None, envs: HasSpaces | None
) -> Space:
    name = f"{kind}_space"
    stated, recorded = getattr(settings, name), getattr(reader, name, None)
    own = recorded if stated is None else stated_space(stated, values, f"data.{name}")
    if envs is not None and own is not None:
        check_alike(name, own, getattr(envs, name), "The dataset's")
    if envs is not None and stated is None:
        return getattr(envs, name)
    if own is None and isinstance(values, dict):
        raise ConfigError(f"The dataset's {kind}s have several parts, whose spaces it does not hold. Set env.id.")
    return _INFERRED[kind](values) if own is None else own


def _locate(source: str) -> Path:
    if os.path.exists(source):  # noqa: PTH110 (Path's raises on odd names)
        return Path(source)
    if not is_dataset_id(source):
        raise ConfigError(f"There is no dataset at {source}. Give {_KINDS}.")
    if (folder := local_folder(source)).exists():
        return folder
    root = local_folder("")
    known = [each.parents[1].relative_to(root).as_posix() for each in root.glob("**/data/metadata.json")]
    raise ConfigError(
        f"There is no dataset {source}, in this folder or in {root}.{did_you_mean(source, known)} Treadle downloads "
        f"nothing; for one of Minari's own, run: minari download {source}"
    )
