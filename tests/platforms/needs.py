"""Marks for tests that need what some systems lack."""

import sys

import pytest

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
needs_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs Linux or macOS")
needs_windows = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")
