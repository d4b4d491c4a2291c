"""What the server that forks workers loads once."""

import gc

import pytest  # noqa: F401

import treadle.launching
import treadle.saved
import treadle.training  # noqa: F401
from engine.data.jit import load_numba
from engine.launch import worker  # noqa: F401

load_numba()
gc.freeze()
