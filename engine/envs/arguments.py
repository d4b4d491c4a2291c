"""Calling an environment's or a wrapper's constructor with arguments from YAML, which has no arrays."""

import inspect
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

import numpy as np


def call_with_arrays(function: Callable[..., Any], /, *arguments: Any, **kwargs: Any) -> Any:
    """A list of numbers becomes an array if its parameter is annotated as one, or if the call fails otherwise."""
    arrays = {name: array for name, value in kwargs.items() if (array := _as_array(value)) is not None}
    wanted = _annotated_as_arrays(function, arrays.keys())
    try:
        return function(*arguments, **kwargs | {name: arrays[name] for name in wanted})
    except (AttributeError, TypeError, AssertionError, ValueError):
        if len(wanted) < len(arrays):
            with suppress(Exception):  # the first error is the one about what the user wrote
                return function(*arguments, **kwargs | arrays)
        raise


def _as_array(value: Any) -> np.ndarray | None:
    if isinstance(value, list) and value:
        with suppress(ValueError):  # its rows differ in length
            return array if (array := np.array(value)).dtype.kind in "biuf" else None
    return None


def _annotated_as_arrays(function: Callable[..., Any], names: Collection[str]) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters if names else {}
    except ValueError:  # compiled code may not say
        return []
    notes = {name: str(parameters[name].annotation).lower() for name in names if name in parameters}
    return [name for name, note in notes.items() if "ndarray" in note and not re.search("list|sequence", note)]
