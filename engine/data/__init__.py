"""Batches, replay and the arithmetic of returns."""
