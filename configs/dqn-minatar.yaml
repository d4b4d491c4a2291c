# DQN on MinAtar, with the games, network and replay of its paper (Young 2019), and an eighth of its updates
env:
  id: MinAtar/Breakout-v0  # v0 has all six actions, and they are sticky
  num_envs: 8
run:
  env_steps: 1_000_000
eval:
  every: 100_000
policy:
  type: dqn
  nstep: 3
  double: false
  dueling: false
  model:
    encoder: minatar
  explore:
    epsilon: [[0, 1], [5000, 1], [105_000, 0.1]]
  learn:
    batch_size: 64
    updates_per_step: 0.125
    learning_rate: [[0, 1e-3], [100%, 0]]
    adam_epsilon: 3.125e-4
    warmup_steps: 5000
    target_period: 1000
replay:
  size: 100_000
