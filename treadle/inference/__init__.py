"""Trained agents outside a run: loading, acting and exporting."""
