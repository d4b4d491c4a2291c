"""Stages that store transitions, draw batches, and change a batch that was drawn."""
