# DroQ: SAC with 20 updates a step, and dropout and LayerNorm in its critics
env:
  id: Pendulum-v1
run:
  env_steps: 20_000
policy:
  type: droq
