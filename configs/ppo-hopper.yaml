# PPO tuned for Hopper-v5, which needs MuJoCo
extends: ppo-halfcheetah
env:
  id: Hopper-v5
policy:
  discount_factor: 0.99
  gae_lambda: 0.95
  model:
    hidden_sizes: [128, 128]
    initial_std: 0.5
  collect:
    steps_per_env: 512
  learn:
    epochs: 10
    learning_rate: [[0, 3e-4], [100%, 0]]
    clip_range: 0.2
