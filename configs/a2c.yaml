# A2C, for Discrete or Box actions
env:
  num_envs: 8
policy:
  type: a2c
