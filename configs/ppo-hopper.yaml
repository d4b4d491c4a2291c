# PPO tuned for Hopper-v5, which needs MuJoCo
extends: ppo-halfcheetah
env:
  id: Hopper-v5
  num_envs: 4
policy:
  discount_factor: 0.99
  gae_lambda: 0.95
  collect:
    steps_per_env: 512
  learn:
    learning_rate: [[0, 3e-4], [100%, 0]]
