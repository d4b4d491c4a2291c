"""LinUCB and linear Thompson sampling."""

from policies.settings.base import Algorithms

BUILT_IN: Algorithms = {}
