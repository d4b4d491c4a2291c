"""Meta-learning: MAML and MB-MPO."""
