"""Reward models, and the one stage that applies them."""
