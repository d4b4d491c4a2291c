# Asynchronous PPO, for Discrete or Box actions
env:
  num_envs: 10
policy:
  type: appo
