"""Assembling a whole checked config from presets, files and overrides."""
