"""What can be read of a Stable-Baselines3 .zip without running it: plain JSON, and tensors."""

import json
import warnings
import zipfile
import zlib
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path

import torch
from torch import Tensor

from engine.errors import ConfigError

PICKLED = ":serialized:"

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Archive:
    data: dict[str, object]  # a pickled object is a mapping of ":type:" and its attributes, as text if not JSON
    weights: Tensors
    extras: dict[str, object]  # the other files of tensors, by name. None for one that holds more than tensors

    def attributes(self, name: str) -> dict[str, object]:
        return dict(value) if isinstance(value := self.data.get(name), dict) else {}


def read_archive(path: Path) -> Archive:
    if not path.is_file() and path.with_name(f"{path.name}.zip").is_file():  # `save` adds the ending
        path = path.with_name(f"{path.name}.zip")
    try:
        with zipfile.ZipFile(path) as file:
            # A model that was unpacked and packed again has its files in a folder.
            names = {name.rpartition("/")[2]: name for name in file.namelist()}
            members = {name: file.read(names[name]) for name in names if name == "data" or name.endswith(".pth")}
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror or error}.") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise ConfigError(f"{path} is neither a .yml nor a whole .zip from model.save() ({error}).") from None
    if "parameter_list" in names:
        raise ConfigError(f"{path} is from the TensorFlow Stable-Baselines. Only Stable-Baselines3's can be imported.")
    if missing := [name for name in ("data", "policy.pth") if name not in members]:
        raise ConfigError(f"{path} is not a Stable-Baselines3 model: it has no {' and no '.join(missing)}.")
    data, loaded = _data(path, members.pop("data")), {name: _loaded(content) for name, content in members.items()}
    return Archive(data, _weights(path, loaded.pop("policy.pth")), loaded)


def _data(path: Path, text: bytes) -> dict[str, object]:
    try:
        data = json.loads(text, object_hook=lambda each: {key: each[key] for key in each if key != PICKLED})
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is damaged: its `data` is not JSON ({error}).") from None
    if not isinstance(data, dict):
        raise ConfigError(f"{path} is damaged: its `data` holds no settings.")
    return data


def _loaded(content: bytes) -> object:
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.load(BytesIO(content), map_location="cpu", weights_only=True)
    except Exception:  # torch has many kinds for a file that it will not or cannot read
        return None


def _weights(path: Path, loaded: object) -> Tensors:
    if not (isinstance(loaded, dict) and all(isinstance(each, Tensor) for each in loaded.values())):
        raise ConfigError(f"The policy.pth in {path} is damaged, or holds more than tensors. Nothing is unpickled.")
    for name, tensor in loaded.items():
        if not tensor.isfinite().all():
            raise ConfigError(f"The weight {name} in {path} holds a NaN or an infinity. Import an earlier model.")
    return {str(name): tensor.detach().float() for name, tensor in loaded.items()}
