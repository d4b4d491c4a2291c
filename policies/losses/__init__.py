"""Losses as pure functions. Each checks its shapes and returns one value per row, for the caller to reduce."""
