# DQN with every switch on: double, dueling, 3-step, prioritised, distributional and noisy
run:
  env_steps: 50_000
policy:
  type: dqn
  nstep: 3
  noisy: true
  distributional:  # wide enough for any rewards between -1 and 1
    low: -100
    high: 100
  learn:
    batch_size: 64
    updates_per_step: 0.5
    learning_rate: 1e-3
replay:
  prioritized: true
