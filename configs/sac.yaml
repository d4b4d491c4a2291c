# Soft actor-critic with a tuned temperature, for bounded continuous or Discrete actions
env:
  id: Pendulum-v1
run:
  env_steps: 20_000
policy:
  type: sac
