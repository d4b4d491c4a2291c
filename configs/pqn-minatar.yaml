# PQN on MinAtar, with its authors' settings (Gallici 2025)
env:
  id: MinAtar/Breakout-v0  # v0 has all six actions, and they are sticky
  num_envs: 128
run:
  env_steps: 10_000_000
eval:
  every: 250_000
policy:
  type: pqn
  model:
    encoder: minatar
  collect:
    steps_per_env: 32
  explore:
    epsilon: [[0, 1], [10%, 0.05]]
  learn:
    epochs: 2
    learning_rate: [[0, 5e-4], [100%, 0]]
