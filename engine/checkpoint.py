"""The checkpoint format: arrays in safetensors, everything else in JSON, and no pickle."""

import hashlib
import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from engine.errors import TreadleError

FORMAT_VERSION = 1
FOLDER, TENSORS_FILE, STATE_FILE = "checkpoints", "tensors.safetensors", "state.json"


def save(run_dir: Path, iteration: int, state: Mapping[str, Any]) -> Path:
    """Write `checkpoints/iteration-N`. The folder appears whole or not at all."""
    final = run_dir / FOLDER / f"iteration-{iteration:010d}"
    if final.exists():
        return final
    structure, tensors = split_state(state)
    payload = safetensors.torch.save(tensors)
    document = {"format_version": FORMAT_VERSION, "tensors_sha256": _sha256(payload), "state": structure}
    partial = final.with_name(f".{final.name}.partial")
    partial.mkdir(parents=True)
    try:
        _write(partial / TENSORS_FILE, payload)
        _write(partial / STATE_FILE, json.dumps(document, indent=1).encode())
        partial.rename(final)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return final


def latest(run_dir: Path) -> Path:
    found = sorted((run_dir / FOLDER).glob("iteration-*"))
    if not found:
        raise TreadleError(f"{run_dir} holds no checkpoint. Give the folder of a run that finished or saved one.")
    return found[-1]


def load(folder: Path) -> dict[str, Any]:
    try:
        document = json.loads((folder / STATE_FILE).read_bytes())
        if (version := document["format_version"]) == FORMAT_VERSION:
            payload = (folder / TENSORS_FILE).read_bytes()
            if _sha256(payload) != document["tensors_sha256"]:
                raise ValueError(f"{TENSORS_FILE} does not match its checksum")
            return _join(document["state"], safetensors.torch.load(payload))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise TreadleError(f"The checkpoint {folder} is damaged: {error}") from None
    raise TreadleError(f"{folder} has format version {version}, and this Treadle reads {FORMAT_VERSION}. Upgrade it.")


def weights_sha256(weights: Mapping[str, torch.Tensor]) -> str:
    """A fingerprint of named tensors: equal only for equal names, shapes and bits."""
    return _sha256(safetensors.torch.save({name: _compact(tensor) for name, tensor in weights.items()}))


def split_state(state: Any) -> tuple[Any, dict[str, torch.Tensor]]:
    """A structure that JSON can hold, and the tensors it refers to. What JSON lacks is tagged with a `$` key."""
    tensors: dict[str, torch.Tensor] = {}

    def encode(value: Any, path: str) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf"):
            name = path if path not in tensors else f"{path}#{len(tensors)}"
            is_tensor = isinstance(value, torch.Tensor)
            tensors[name] = _compact(value if isinstance(value, torch.Tensor) else torch.from_numpy(value.copy()))
            return {"$tensor" if is_tensor else "$array": name}
        if isinstance(value, list | tuple):
            items = [encode(item, f"{path}/{index}") for index, item in enumerate(value)]
            return items if isinstance(value, list) else {"$tuple": items}
        if isinstance(value, Mapping):
            pairs = [[encode(key, path), encode(value[key], f"{path}/{key}")] for key in value]
            return dict(pairs) if all(isinstance(k, str) and k[:1] != "$" for k in value) else {"$pairs": pairs}
        raise TreadleError(
            f"Cannot save {path}, a {type(value).__name__}. A state_dict may hold numbers, text, None, numeric "
            "arrays, tensors, and lists, tuples and dicts of those."
        )

    return encode(state, "state"), tensors


def _join(value: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    match value:
        case {"$tensor": name}:
            return tensors[name].clone()
        case {"$array": name}:
            return tensors[name].numpy().copy()
        case {"$tuple": items}:
            return tuple(_join(items, tensors))
        case {"$pairs": pairs}:
            return dict(_join(pairs, tensors))
        case dict():
            return {key: _join(item, tensors) for key, item in value.items()}
        case list():
            return [_join(item, tensors) for item in value]
    return value


def _compact(tensor: torch.Tensor) -> torch.Tensor:
    """safetensors refuses views and shared storage."""
    return tensor.detach().cpu().clone(memory_format=torch.contiguous_format)


def _sha256(payload: bytes) -> str:
    return hashlib.sha256(payload).hexdigest()


def _write(path: Path, payload: bytes) -> None:
    with path.open("wb") as file:
        file.write(payload)
        file.flush()
        os.fsync(file.fileno())
