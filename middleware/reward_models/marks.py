"""What a reward model's methods can promise, so that they are called in a quicker way.

A promise belongs to the method and not to the class, so a subclass that replaces the method does not inherit it.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from engine.data.columns import Columns
from engine.data.transfers import opened

Method = TypeVar("Method", bound=Callable[..., Any])


def row_wise(method: Method) -> Method:
    """Mark a `compute_reward` or `compute_loss` that gives each row a number which depends on that row alone.

    Batches are then padded to a few sizes, so that compiled code serves them however their row counts vary.
    """
    vars(method)["row_wise"] = True
    return method


def takes_columns(method: Method) -> Method:
    """Mark a method that takes plain columns for a batch and leaves them unchanged, so that it needs no copy."""
    vars(method)["takes_columns"] = True
    return method


def reads(*names: str) -> Callable[[Method], Method]:
    """Mark a method with the only columns that it needs, so that no others are moved about for it."""

    def mark(method: Method) -> Method:
        vars(method)["reads"] = names
        return method

    return mark


def read_by(method: Callable[..., Any], batch: Any) -> Any:
    if (names := getattr(method, "reads", None)) is None:
        return batch
    rows = batch if type(batch) is Columns else opened(batch)
    return Columns({name: rows[name] for name in names})
