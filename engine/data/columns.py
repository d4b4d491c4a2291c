"""Named columns of arrays or tensors, nested where an observation is a Dict. Stages compute on these."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from engine.errors import TreadleError, did_you_mean


class MissingColumnError(TreadleError, KeyError, AttributeError):
    __str__ = Exception.__str__  # KeyError would put the message in quotes


class Columns(dict[str, Any]):
    """A dict whose columns can also be read as attributes, and which names a column that is missing."""

    def __missing__(self, name: str) -> Any:
        raise MissingColumnError(
            f"The batch has no column '{name}'.{did_you_mean(str(name), self)} It has: {', '.join(self)}. "
            "A policy adds columns with extra_action_out_fn or postprocess_fn."
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value


def map_columns(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Apply `function` to each leaf, together with the same leaf of the `others`. A bare array is its own leaf."""
    if not isinstance(tree, dict):
        return function(tree, *others)
    if not others:
        mapped = Columns()
        for key, value in tree.items():
            mapped[key] = map_columns(function, value) if isinstance(value, dict) else function(value)
        return mapped
    return Columns({key: map_columns(function, tree[key], *[other[key] for other in others]) for key in tree})


def map_paths(function: Callable[[tuple[str, ...], Any], Any], tree: Any, path: tuple[str, ...] = ()) -> Any:
    """Apply `function` to the keys that lead to each leaf, and the leaf."""
    if not isinstance(tree, dict):
        return function(path, tree)
    return Columns({key: map_paths(function, value, (*path, key)) for key, value in tree.items()})


def leaves(tree: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each leaf with the keys that lead to it."""
    if not isinstance(tree, dict):
        yield path, tree
        return
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from leaves(value, (*path, key))
        else:
            yield (*path, key), value


def form_of(tree: Any) -> Hashable:
    """Equal for trees whose leaves have the same names, shapes and dtypes."""
    if not isinstance(tree, dict):
        return tree.shape, tree.dtype
    return frozenset([(k, form_of(v)) if isinstance(v, dict) else (k, v.shape, v.dtype) for k, v in tree.items()])


def nest(pairs: Iterable[tuple[tuple[str, ...], Any]]) -> Columns:
    """The tree whose `leaves` these are."""
    tree = Columns()
    for path, value in pairs:
        branch = tree
        for key in path[:-1]:
            branch = branch.setdefault(key, Columns())
        branch[path[-1]] = value
    return tree


def row_count(tree: Any) -> int:
    """The length of an array, or of the columns in a nested dict."""
    while isinstance(tree, dict):
        tree = next(iter(tree.values()))
    return len(tree)


def select(tree: Any, index: Any) -> Any:
    """Index every leaf."""
    return map_columns(itemgetter(index), tree)


def take(tree: Any, rows: np.ndarray) -> Any:
    """`select` for arrays and integer rows, several times faster. Always copies."""
    if not isinstance(tree, dict):
        return tree.take(rows, 0)
    taken = Columns()
    for key, column in tree.items():
        taken[key] = take(column, rows) if isinstance(column, dict) else column.take(rows, 0)
    return taken


def put(tree: Any, index: Any, values: Any) -> None:
    """Assign to every leaf, in place."""
    if not isinstance(tree, dict):
        tree[index] = values
        return
    for key, column in tree.items():
        if isinstance(column, dict):
            put(column, index, values[key])
        else:
            column[index] = values[key]


def stack(trees: Sequence[Any]) -> Any:
    """Copy trees of arrays into one, along a new first axis."""
    return _joined(np.array, trees)


def concatenate(trees: Sequence[Any]) -> Any:
    """Join the rows of several arrays, or of nested dicts with the same columns."""
    return _joined(np.concatenate, trees)


def _joined(join: Callable[[Any], np.ndarray], trees: Sequence[Any]) -> Any:
    if not isinstance(trees[0], dict):
        return join(trees)
    return Columns({key: _joined(join, [tree[key] for tree in trees]) for key in trees[0]})


def merge_axes(tree: Any) -> Any:
    """[A, B, ...] to [A * B, ...]."""
    return map_columns(lambda column: column.reshape(column.shape[0] * column.shape[1], *column.shape[2:]), tree)
