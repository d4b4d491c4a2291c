# The RL Zoo's SAC for Pendulum
extends: ../workloads/sac-pendulum.yaml
run:
  env_steps: 20_000
