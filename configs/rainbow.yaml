# DQN with every switch on: double, dueling, 3-step, prioritised, distributional and noisy
run:
  env_steps: 30_000
policy:
  type: dqn
  nstep: 3
  noisy: true
  distributional:  # wide enough for any rewards between -1 and 1
    low: -100
    high: 100
  normalize:
    observations: auto  # or the noise drowns small inputs
  explore:
    epsilon: [[0, 1], [10_000, 0]]  # by its noise alone, CartPole often settles on drifting off the track
  collect:
    steps_per_env: 16
  learn:
    batch_size: 64
    updates_per_step: 0.25
    learning_rate: [[0, 3e-3], [100%, 0]]
    target_period: 100
replay:
  prioritized: true
