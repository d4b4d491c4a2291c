"""Off-policy actor-critics: DDPG, TD3, TD3-VAE and SAC."""
