# PPO tuned for CartPole-v1
env:
  id: CartPole-v1
  num_envs: 8
run:
  env_steps: 100_000
policy:
  type: ppo
  discount_factor: 0.98
  gae_lambda: 0.8
  collect:
    steps_per_env: 32
  learn:
    batch_size: 256
    epochs: 20
    learning_rate: [[0, 1e-3], [100%, 0]]
    clip_range: [[0, 0.2], [100%, 0]]
