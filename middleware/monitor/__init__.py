"""Stages that log a run, show its progress and end it."""
