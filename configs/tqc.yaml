# TQC: SAC whose critics learn quantiles of the return, and drop the highest from their targets
env:
  id: Pendulum-v1
run:
  env_steps: 20_000
policy:
  type: tqc
