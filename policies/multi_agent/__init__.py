"""Algorithms that need several agents: central critics, networked PG and social influence."""
