"""Learned dynamics, and the stages that train on imagined transitions."""
