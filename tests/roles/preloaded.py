"""What the server that forks workers loads once."""

import gc

import pytest  # noqa: F401

import treadle.inference.saved
import treadle.launching
import treadle.training  # noqa: F401
from engine.data.jit import load_numba
from engine.distributed import worker  # noqa: F401

load_numba()
gc.freeze()
