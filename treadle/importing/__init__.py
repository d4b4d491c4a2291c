"""`treadle import`: models from Stable-Baselines3, and settings from its RL Zoo. Nothing in them is run."""
