"""State as one safetensors file with JSON in its header, for what is saved over and over under one name."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch

from engine.checkpoint.format import split_state, weights_sha256
from engine.data.trees import join_tree
from engine.errors import TreadleError
from engine.files import sync_folder, write_whole


def write_file(path: Path, kind: str, version: int, state: Mapping[str, Any]) -> None:
    structure, tensors, _ = split_state(state)
    text = json.dumps(structure)
    header = {"kind": kind, "format_version": str(version), "sha256": _checksum(text, tensors), "state": text}
    try:
        write_whole(path, safetensors.torch.save(tensors, header))
        sync_folder(path.parent)
    except OSError as error:
        raise TreadleError(f"Cannot write {path} ({error.strerror}). Any earlier file there is as it was.") from error


def read_file(path: Path, kind: str, version: int) -> Any:
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = file.metadata() or {}
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 (it is no dict)
    except (OSError, safetensors.SafetensorError) as error:
        raise TreadleError(f"Cannot read {path} as a saved {kind}: {error}.") from None
    if header.get("kind") != kind:
        raise TreadleError(f"{path} is not a saved {kind}.")
    if (found := header.get("format_version")) != str(version):
        raise TreadleError(f"{path} has format version {found}, and this Treadle reads {version}. Upgrade it.")
    if header.get("sha256") != _checksum(header.get("state", ""), tensors):
        raise TreadleError(f"{path} is damaged: it does not match its checksum.")
    return join_tree(json.loads(header["state"]), tensors)


def _checksum(text: str, tensors: Mapping[str, Any]) -> str:
    return hashlib.sha256((text + weights_sha256(tensors)).encode()).hexdigest()
