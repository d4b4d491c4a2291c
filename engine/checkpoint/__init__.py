"""Checkpoints: arrays in safetensors, everything else in JSON, and no pickle."""

from engine.checkpoint.format import DamagedError, load, split_state, weights_sha256
from engine.checkpoint.store import best, latest, save

__all__ = ["DamagedError", "best", "latest", "load", "save", "split_state", "weights_sha256"]
