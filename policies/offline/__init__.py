"""Algorithms that train on a dataset: BC, MARWIL, CQL, TD3+BC and IQL."""
