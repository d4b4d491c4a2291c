# SAC on MountainCarContinuous, with a fading RND bonus to find the flag
extends: sac
env:
  id: MountainCarContinuous-v0
run:
  env_steps: 50_000
policy:
  discount_factor: 0.999
  nstep: 10
  auto_temperature: false
  model:
    hidden_sizes: [64, 64]
  normalize:
    observations: true
  collect:
    steps_per_env: 32
  learn:
    temperature: [[0, 0.05], [100%, 0.005]]
    learning_rate: [[0, 1e-3], [100%, 1e-4]]
reward_model:
  type: rnd
  weight: [[0, 20], [40%, 0]]
