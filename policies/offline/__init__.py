"""Algorithms that train on a dataset: BC, MARWIL and CQL."""
