"""Environments that work on batches of tensors, and so can stay on a device."""
