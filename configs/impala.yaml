# IMPALA, for Discrete or Box actions
env:
  num_envs: 10
run:
  collectors: 2
policy:
  type: impala
