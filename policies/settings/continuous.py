"""DDPG, TD3, SAC and CQL."""

from policies.settings.base import Algorithms

BUILT_IN: Algorithms = {}
