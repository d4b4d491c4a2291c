"""The run's whole config, for a user's encoder or network that names `cfg`, however deep in a model it is built."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from engine.config.documents import to_easydict

_config: ContextVar[Mapping[str, Any] | None] = ContextVar("treadle_run_config", default=None)


@contextmanager
def offering(cfg: Mapping[str, Any] | None) -> Iterator[None]:
    token = _config.set(cfg)
    try:
        yield
    finally:
        _config.reset(token)


def offered() -> dict[str, object]:
    """The keyword `cfg`, or none outside a run."""
    cfg = _config.get()
    return {} if cfg is None else {"cfg": to_easydict({"env": {}, **cfg})}
