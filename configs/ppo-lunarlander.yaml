# PPO tuned for LunarLander-v3, which needs the extra box2d
env:
  id: LunarLander-v3
  num_envs: 16
run:
  env_steps: 1_000_000
eval:
  every: 100_000
policy:
  type: ppo
  discount_factor: 0.999
  gae_lambda: 0.98
  normalize:
    observations: true
    rewards: true
  collect:
    steps_per_env: 256
  learn:
    batch_size: 128
    epochs: 8
    learning_rate: [[0, 6e-4], [100%, 0]]
    entropy_weight: 0.005
