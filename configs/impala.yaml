# IMPALA, for Discrete or Box actions
env:
  num_envs: 10
policy:
  type: impala
