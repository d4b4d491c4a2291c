"""One checkpoint: a folder that appears whole or not at all, and the blocks of large arrays that it refers to."""

import hashlib
import json
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from engine.data.blocks import CHANGED, Blocks
from engine.data.trees import join_tree, split_tree
from engine.errors import TreadleError
from engine.files import move, sync_folder, write_synced, write_whole

FORMAT_VERSION = 1
TENSORS_FILE, STATE_FILE, BLOCKS_FOLDER = "tensors.safetensors", "state.json", "blocks"


class DamagedError(TreadleError):
    def __init__(self, folder: Path, problem: Any) -> None:
        earlier = [each for each in sorted(folder.parent.glob("iteration-*")) if each.name < folder.name]
        offer = f" The one before it is {earlier[-1]}: give that in place of the run folder." if earlier else ""
        super().__init__(f"The checkpoint {folder} is damaged: {problem}.{offer}")


def write(folder: Path, state: Mapping[str, Any]) -> None:
    structure, tensors, large = split_state(state)
    payload = safetensors.torch.save(tensors)
    partial_folder, store = folder.with_name(f".{folder.name}.partial"), folder.parent / BLOCKS_FOLDER
    shutil.rmtree(partial_folder, ignore_errors=True)
    partial_folder.mkdir(parents=True)
    try:
        blocks = {name: _write_blocks(store, each) for name, each in large.items()}
        content = {"tensors_sha256": _sha256(payload), "blocks": blocks, "state": structure}
        document = {"format_version": FORMAT_VERSION, "sha256": _sha256(json.dumps(content).encode()), **content}
        write_synced(partial_folder / TENSORS_FILE, payload)
        write_synced(partial_folder / STATE_FILE, json.dumps(document).encode())
        for each in (partial_folder, *[store] * bool(blocks)):
            sync_folder(each)
        move(partial_folder, folder)
        sync_folder(folder.parent)
    finally:
        shutil.rmtree(partial_folder, ignore_errors=True)


def load(folder: Path) -> Any:
    """The saved state. Large arrays come as `Blocks`, which are read and checked when their owner asks."""
    document = _document(folder)
    with _reading(folder):
        arrays: dict[str, Any] = _tensors(folder / TENSORS_FILE, document["tensors_sha256"])
        for name, each in document["blocks"].items():
            names = {int(number): stored for number, stored in each["names"].items()}
            arrays[name] = Blocks(each["rows"], names, partial(_read_blocks, folder, each))
        return join_tree(document["state"], arrays)


def load_config(folder: Path) -> dict[str, Any] | None:
    """The state's `config` alone, which is quick."""
    document = _document(folder)
    with _reading(folder):
        return join_tree(document["state"]["config"], {})


def block_files(folder: Path) -> set[Path]:
    """The files outside its folder that a checkpoint needs."""
    stored = [name for each in _document(folder)["blocks"].values() for name in each["names"].values()]
    return {_block_file(folder.parent / BLOCKS_FOLDER, name) for name in stored}


def weights_sha256(weights: Mapping[str, torch.Tensor]) -> str:
    """A fingerprint of named tensors: equal only for equal names, shapes and bits."""
    return _sha256(safetensors.torch.save({name: _compact(tensor) for name, tensor in weights.items()}))


def split_state(state: Any) -> tuple[Any, dict[str, torch.Tensor], dict[str, Blocks]]:
    structure, arrays = split_tree(state, "state", "save")
    large = {name: each for name, each in arrays.items() if isinstance(each, Blocks) and each.live is not None}
    return structure, {name: _compact(array) for name, array in arrays.items() if name not in large}, large


def _write_blocks(store: Path, blocks: Blocks) -> dict[str, Any]:
    """A block's file is named by its checksum, so checkpoints share those that did not change."""
    array, rows = blocks.live, blocks.rows
    assert array is not None
    store.mkdir(exist_ok=True)
    for number, name in blocks.names.items():
        if name == CHANGED or not _block_file(store, name).exists():
            payload = safetensors.torch.save({"rows": _compact(array[number * rows : (number + 1) * rows])})
            name = _sha256(payload)
            write_whole(_block_file(store, name), payload)
            blocks.names[number] = name
    names = {str(number): name for number, name in sorted(blocks.names.items())}
    return {"shape": array.shape, "dtype": array.dtype.name, "rows": rows, "names": names}


def _read_blocks(folder: Path, layout: Mapping[str, Any]) -> np.ndarray:
    with _reading(folder):
        array = np.zeros(layout["shape"], layout["dtype"])
        for number, name in layout["names"].items():
            block = _tensors(_block_file(folder.parent / BLOCKS_FOLDER, name), name)["rows"].numpy()
            array[int(number) * layout["rows"] :][: len(block)] = block
        return array


def _block_file(store: Path, name: str) -> Path:
    if not re.fullmatch("[0-9a-f]{64}", name):
        raise ValueError(f"{name!r} is not a block's name")
    return store / f"{name}.safetensors"


def _document(folder: Path) -> dict[str, Any]:
    with _reading(folder):
        try:
            document = json.loads((folder / STATE_FILE).read_bytes())
        except ValueError:
            raise ValueError(f"{STATE_FILE} is not JSON") from None
        if (version := document["format_version"]) == FORMAT_VERSION:
            content = {name: document[name] for name in ("tensors_sha256", "blocks", "state")}
            if _sha256(json.dumps(content).encode()) != document["sha256"]:
                raise ValueError(f"{STATE_FILE} does not match its checksum")
            return content
    raise TreadleError(f"{folder} has format version {version}, and this Treadle reads {FORMAT_VERSION}. Upgrade it.")


def _tensors(path: Path, checksum: str) -> dict[str, torch.Tensor]:
    payload = path.read_bytes()
    if _sha256(payload) != checksum:
        raise ValueError(f"{path.name} does not match its checksum")
    return {name: tensor.clone() for name, tensor in safetensors.torch.load(payload).items()}


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise DamagedError(folder, error) from error
    except (LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DamagedError(folder, f"{STATE_FILE} is not in Treadle's format ({error!r})") from None


def _compact(array: torch.Tensor | np.ndarray | Blocks) -> torch.Tensor:
    """safetensors refuses views and shared storage."""
    if isinstance(array, torch.Tensor):
        return array.detach().cpu().clone(memory_format=torch.contiguous_format)
    return torch.from_numpy(np.array(array, order="C"))


def _sha256(payload: bytes) -> str:
    return hashlib.sha256(payload).hexdigest()
