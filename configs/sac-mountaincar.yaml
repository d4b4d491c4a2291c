# SAC on MountainCarContinuous, where only noise that is correlated in time finds the flag
extends: sac
env:
  id: MountainCarContinuous-v0
run:
  env_steps: 50_000
policy:
  discount_factor: 0.999
  nstep: 5
  auto_temperature: false
  model:
    hidden_sizes: [64, 64]
  normalize:
    observations: true
  collect:
    steps_per_env: 32
  explore:
    correlation: 0.95
    random_steps: 0
  learn:
    temperature: [[0, 0.2], [100%, 0.01]]
    learning_rate: [[0, 1e-3], [100%, 1e-4]]
