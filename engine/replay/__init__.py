"""Replay storage: rings of transitions, priorities, sequences and stacked frames."""
