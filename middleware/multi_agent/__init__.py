"""Stages for runs with several agents."""
