# DQN with hindsight replay, flipping 15 bits to match a goal
env:
  id: treadle.envs:BitFlip
  kwargs:
    bits: 15
run:
  env_steps: 40_000
eval:
  episodes: 100
policy:
  type: dqn
  discount_factor: 0.95
  model:
    hidden_sizes: [256]
  collect:
    steps_per_env: 16
  explore:
    epsilon: [[0, 1], [2_000, 0.1]]
  learn:
    batch_size: 128
    updates_per_step: 0.25
    warmup_steps: 500
    learning_rate: 1e-3
    target_period: 200
replay:
  size: 100_000
her:
  strategy: future
  copies: 4
