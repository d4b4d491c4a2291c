# DDPG, for bounded continuous actions
env:
  id: Pendulum-v1
run:
  env_steps: 20_000
policy:
  type: ddpg
