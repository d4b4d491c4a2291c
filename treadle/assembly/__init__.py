"""From a config to a pipeline: its recipe's stages, with those of `stages` in their places."""
