# SAC with state-dependent exploration, tuned for MountainCarContinuous
env:
  id: MountainCarContinuous-v0
run:
  env_steps: 50_000
policy:
  type: sac-gsde
  discount_factor: 0.999
  nstep: 5
  auto_temperature: false
  noise_period: 32
  model:
    hidden_sizes: [64, 64]
    initial_std: 0.5
  normalize:
    observations: true
  collect:
    steps_per_env: 32
  explore:
    random_steps: 0
  learn:
    updates_per_step: 0.5
    temperature: [[0, 0.1], [100%, 0.01]]
    learning_rate: [[0, 1e-3], [100%, 1e-4]]
