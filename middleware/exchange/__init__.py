"""Stages that carry data and weights between processes."""
