"""Recorded transitions: reading them, checking them against their spaces, and writing them."""
