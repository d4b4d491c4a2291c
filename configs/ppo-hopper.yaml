# PPO tuned for Hopper-v5, which needs MuJoCo
extends: ppo-halfcheetah
env:
  id: Hopper-v5
policy:
  discount_factor: 0.997
  gae_lambda: 0.97
  collect:
    steps_per_env: 512
  model:
    initial_std: 0.3
  learn:
    epochs: 10
    learning_rate: [[0, 2e-4], [100%, 0]]
    clip_range: 0.2
