# CrossQ: SAC with batch renormalisation in place of a target network
env:
  id: Pendulum-v1
run:
  env_steps: 20_000
policy:
  type: crossq
