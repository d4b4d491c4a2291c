"""Q-learning: SimpleQ, DQN with Rainbow's switches, R2D2, NGU and PQN."""
