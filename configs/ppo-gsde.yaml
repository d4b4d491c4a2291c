# PPO with state-dependent exploration, tuned for MountainCarContinuous
env:
  id: MountainCarContinuous-v0
  num_envs: 8
run:
  env_steps: 50_000
policy:
  type: ppo-gsde
  discount_factor: 0.999
  noise_period: 32
  model:
    initial_std: 0.6
  normalize:
    observations: true
    rewards: true
  collect:
    steps_per_env: 256
  learn:
    batch_size: 128
    learning_rate: [[0, 1e-3], [100%, 0]]
