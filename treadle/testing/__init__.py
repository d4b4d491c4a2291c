"""Checks of your own parts, for pytest. `treadle check` makes the same ones."""

from treadle.testing.examination import Finding, check
from treadle.testing.stages import run_stages

__all__ = ["Finding", "check", "run_stages"]
