# DQN on MinAtar, with the games, network and replay of its paper (Young 2019), and Adam
env:
  id: MinAtar/Breakout-v0  # v0 has all six actions, and they are sticky
run:
  env_steps: 1_000_000
eval:
  every: 100_000
policy:
  type: dqn
  double: false
  dueling: false
  model:
    encoder: minatar
  explore:
    epsilon: [[0, 1], [5000, 1], [105_000, 0.1]]
  learn:
    learning_rate: 2.5e-4
    adam_epsilon: 3.125e-4
    warmup_steps: 5000
    target_period: 1000
replay:
  size: 100_000
