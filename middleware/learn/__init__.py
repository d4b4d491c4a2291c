"""Stages that prepare batches and update a policy."""
