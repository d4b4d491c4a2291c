# PPO, for Discrete or Box actions
env:
  num_envs: 8
policy:
  type: ppo
  collect:
    steps_per_env: 256
