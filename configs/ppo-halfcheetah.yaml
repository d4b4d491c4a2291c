# PPO tuned for HalfCheetah-v5, which needs MuJoCo
env:
  id: HalfCheetah-v5
  num_envs: 8
run:
  env_steps: 1_000_000
eval:
  every: 100_000
  episodes: 10
policy:
  type: ppo
  discount_factor: 0.97
  gae_lambda: 0.9
  model:
    hidden_sizes: [128, 128]
    activation: relu
    initial_std: 0.5
  normalize:
    observations: true
    rewards: true
  collect:
    steps_per_env: 256
  learn:
    batch_size: 128
    epochs: 10
    learning_rate: [[0, 5e-4], [100%, 0]]
    grad_clip: 0.8
