# PQN on MinAtar, tuned for a tenth of its authors' steps (Gallici 2025)
env:
  id: MinAtar/Breakout-v0  # v0 has all six actions, and they are sticky
  num_envs: 128
run:
  env_steps: 1_000_000
eval:
  every: 100_000
policy:
  type: pqn
  model:
    encoder: minatar
  collect:
    steps_per_env: 32
  explore:
    epsilon: [[0, 1], [80%, 0.05]]  # with a shorter fall, some seeds never cross Freeway's road
  learn:
    epochs: 2
    learning_rate: [[0, 2e-3], [100%, 0]]
