"""Writing a Minari dataset, which appears whole or not at all."""

import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from itertools import count
from pathlib import Path
from secrets import token_hex
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from engine.data.columns import Columns, concatenate, select
from engine.datasets.minari_format import DATA_FOLDER, is_dataset_id, local_folder, storage_class
from engine.envs.make import Envs
from engine.envs.spaces import parts_of, to_env_actions
from engine.errors import ConfigError
from engine.files import move


def destination(out: Path | None, dataset_id: str | None, name: str) -> tuple[Path, str]:
    """A folder that is not in use, and the dataset's id. By default, the next version of `name` among Minari's."""
    if dataset_id is not None and not is_dataset_id(dataset_id):
        raise ConfigError(f"--id should be NAME-v0 or NAMESPACE/NAME-v0, as Minari's ids are (got {dataset_id!r}).")
    if out is not None:
        out = out.expanduser().resolve()
        dataset_id = dataset_id or (out.name if is_dataset_id(out.name) else f"{_as_name(out.name)}-v0")
    else:
        versions = (f"{_as_name(name)}-v{number}" for number in count())
        dataset_id = dataset_id or next(each for each in versions if not local_folder(each).exists())
        out = local_folder(dataset_id).resolve()
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise ConfigError(f"{out} is there already, and nothing is overwritten. Choose another --out or --id.")
    return out, dataset_id


@contextmanager
def new_storage(folder: Path, envs: Envs, **metadata: Any) -> Iterator[Any]:
    """Minari's storage for these environments' episodes. It is moved to `folder` if the block ends well."""
    kind, partial = storage_class("treadle collect"), folder.with_name(f".{folder.name}.{token_hex(4)}.partial")
    try:
        partial.mkdir(parents=True)
        # Minari's default would store images as JPEG, which changes them.
        storage = kind.new(partial / DATA_FOLDER, envs.observation_space, envs.action_space, jpeg_encoding=False)
        storage.update_metadata({"minari_version": version("minari"), **_env_spec(envs), **metadata})
        yield storage
        with suppress(FileNotFoundError):
            folder.rmdir()  # Windows moves nothing onto a folder, even an empty one
        move(partial, folder)
    except OSError as error:
        raise ConfigError(f"Cannot write the dataset {folder}: {error}.") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def add_episodes(storage: Any, episodes: Iterable[Columns]) -> None:
    """Each episode is its rows, as a collector gives them."""
    from minari.data_collector import EpisodeBuffer

    def buffer_of(rows: Columns) -> Any:
        obs = concatenate([rows.obs, select(rows.next_obs, np.s_[-1:])])
        return EpisodeBuffer(
            observations=_as_minari_nests(obs, storage.observation_space),
            actions=to_env_actions(storage.action_space, rows.action),
            rewards=rows.reward,
            terminations=rows.terminated,
            truncations=rows.truncated,
            infos={},
        )

    storage.update_episodes(map(buffer_of, episodes))


def _as_minari_nests(columns: Any, space: Space) -> Any:
    if (parts := parts_of(space)) is None:
        return columns
    nested = {name: _as_minari_nests(columns[name], part) for name, part in parts.items()}
    return tuple(nested.values()) if isinstance(space, spaces.Tuple) else nested


def _env_spec(envs: Envs) -> dict[str, str]:
    """For Minari's `recover_environment`, if that would give observations like these."""
    if envs.example.spec is not None and envs.observation_space == envs.own_observation_space:
        with suppress(TypeError, ValueError):  # it holds a function
            return {"env_spec": envs.example.spec.to_json()}
    return {}


def _as_name(text: str) -> str:
    return re.sub(r"[^-\w]+", "-", text).strip("-") or "dataset"
