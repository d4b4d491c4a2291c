# SimBa: SAC with normalised observations and large residual networks
env:
  id: Pendulum-v1
run:
  env_steps: 20_000
policy:
  type: simba
