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

from engine.data.trees import join_tree, split_tree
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
            tensors = {name: tensor.clone() for name, tensor in safetensors.torch.load(payload).items()}
            return join_tree(document["state"], tensors)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise TreadleError(f"The checkpoint {folder} is damaged: {error}") from None
    raise TreadleError(f"{folder} has format version {version}, and this Treadle reads {FORMAT_VERSION}. Upgrade it.")


def weights_sha256(weights: Mapping[str, torch.Tensor]) -> str:
    """A fingerprint of named tensors: equal only for equal names, shapes and bits."""
    return _sha256(safetensors.torch.save({name: _compact(tensor) for name, tensor in weights.items()}))


def split_state(state: Any) -> tuple[Any, dict[str, torch.Tensor]]:
    structure, arrays = split_tree(state, "state", "save")
    return structure, {name: _compact(array) for name, array in arrays.items()}


def _compact(array: torch.Tensor | np.ndarray) -> torch.Tensor:
    """safetensors refuses views and shared storage."""
    if isinstance(array, np.ndarray):
        return torch.from_numpy(array.copy())
    return array.detach().cpu().clone(memory_format=torch.contiguous_format)


def _sha256(payload: bytes) -> str:
    return hashlib.sha256(payload).hexdigest()


def _write(path: Path, payload: bytes) -> None:
    with path.open("wb") as file:
        file.write(payload)
        file.flush()
        os.fsync(file.fileno())
