"""The YAML presets, installed as `treadle.configs`."""
