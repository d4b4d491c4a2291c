"""Checkpoints: arrays in safetensors, everything else in JSON, and no pickle.

These names load on first use, so that reading a run's config needs no torch.
"""

from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    from engine.checkpoint.format import DamagedError, load, split_state, weights_sha256  # noqa: F401
    from engine.checkpoint.store import best, latest, save  # noqa: F401
else:
    _NAMES = {"format": ["DamagedError", "load", "split_state", "weights_sha256"], "store": ["best", "latest", "save"]}
    __getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submod_attrs=_NAMES)
