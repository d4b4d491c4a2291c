# PPO tuned for HalfCheetah-v5, which needs MuJoCo
env:
  id: HalfCheetah-v5
  num_envs: 4
run:
  env_steps: 1_000_000
eval:
  every: 100_000
  episodes: 10
policy:
  type: ppo
  discount_factor: 0.98
  gae_lambda: 0.92
  model:
    hidden_sizes: [256, 256]
    activation: relu
    initial_std: 0.2
  normalize:
    observations: true
    rewards: true
  collect:
    steps_per_env: 256
  learn:
    batch_size: 128
    epochs: 15
    learning_rate: [[0, 1e-4], [100%, 0]]
    clip_range: 0.15
    grad_clip: 0.8
