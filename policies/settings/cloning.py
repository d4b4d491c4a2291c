"""BC and MARWIL."""

from policies.settings.base import Algorithms

BUILT_IN: Algorithms = {}
