"""Nested values as JSON and flat arrays, for checkpoints and for messages between processes. There is no pickle."""

from base64 import b64decode, b64encode
from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from engine.data.batch import Batch, as_array, make_batch, to_arrays
from engine.data.blocks import Blocks
from engine.data.transfers import copied
from engine.errors import TreadleError

_PLAIN = frozenset({type(None), bool, int, float, str})
_DEFAULTS = {kind.__name__: kind for kind in (int, float, list, dict)}


def split_tree(tree: Any, root: str, verb: str) -> tuple[Any, dict[str, Any]]:
    """A structure that JSON can hold, and the arrays and tensors it refers to, uncopied.

    What JSON lacks is tagged with a `$` key. `root` starts each array's name, and `verb` is for messages.
    """
    arrays: dict[str, Any] = {}

    def encode(value: Any, path: str) -> Any:
        if type(value) in _PLAIN:
            return value
        if isinstance(value, torch.Tensor | Blocks) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf"):
            name = path if path not in arrays else f"{path}#{len(arrays)}"
            arrays[name] = value
            return {"$tensor" if isinstance(value, torch.Tensor) else "$array": name}
        if isinstance(value, list | tuple):
            items = [encode(item, f"{path}/{index}") for index, item in enumerate(value)]
            return items if isinstance(value, list) else {"$tuple": items}
        if isinstance(value, bytes):
            return {"$bytes": b64encode(value).decode("ascii")}
        if isinstance(value, Batch):
            return {"$batch": encode(to_arrays(value), path)}
        if isinstance(value, deque):
            return {"$deque": [encode(list(value), path), value.maxlen]}
        if isinstance(value, Counter):
            return {"$counter": encode(dict(value), path)}
        if isinstance(value, defaultdict) and (kind := value.default_factory) in _DEFAULTS.values():
            return {"$defaultdict": [kind.__name__, encode(dict(value), path)]}  # type: ignore[union-attr]
        if isinstance(value, dict | Mapping) and not isinstance(value, defaultdict):
            pairs = [[encode(key, path), encode(value[key], f"{path}/{key}")] for key in value]
            return dict(pairs) if all(isinstance(k, str) and k[:1] != "$" for k in value) else {"$pairs": pairs}
        if isinstance(value, np.generic):
            return encode(value.item(), path)
        if isinstance(value, int | float | str):
            return value
        raise TreadleError(
            f"Cannot {verb} {path}, a {type(value).__name__}. Use numbers, text, bytes, None, numeric arrays, "
            "tensors, batches, and lists, tuples, deques and dicts of those."
        )

    return encode(tree, root), arrays


def copy_tree(tree: Any, root: str, verb: str) -> Any:
    """The tree as `split_tree` would give it now, whatever is done to it later."""
    structure, arrays = split_tree(tree, root, verb)
    return join_tree(structure, copied(arrays))


def join_tree(structure: Any, arrays: Mapping[str, Any]) -> Any:
    """The tree that `split_tree` took apart. It shares the memory of `arrays`."""
    if type(structure) is list:
        return [join_tree(item, arrays) for item in structure]
    if type(structure) is not dict:
        return structure
    if len(structure) == 1:
        match next(iter(structure.items())):
            case "$array", name:
                return arrays[name] if isinstance(arrays[name], Blocks) else as_array(arrays[name])
            case "$tensor", name:
                return torch.as_tensor(arrays[name])
            case "$tuple", items:
                return tuple(join_tree(items, arrays))
            case "$bytes", text:
                return b64decode(text)
            case "$batch", columns:
                return make_batch(join_tree(columns, arrays))
            case "$deque", [items, most]:
                return deque(join_tree(items, arrays), most)
            case "$counter", counts:
                return Counter(join_tree(counts, arrays))
            case "$defaultdict", [kind, items]:
                return defaultdict(_DEFAULTS[kind], join_tree(items, arrays))
            case "$pairs", pairs:
                return dict(join_tree(pairs, arrays))
    return {key: join_tree(item, arrays) for key, item in structure.items()}
