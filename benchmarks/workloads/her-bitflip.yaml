# 20k steps and 4,875 updates of plain DQN with HER
env:
  id: treadle.envs:BitFlip
  kwargs:
    bits: 15
run:
  env_steps: 20_000
  compile: true
eval:
  every: null
  episodes: 100
policy:
  type: dqn
  double: false
  dueling: false
  discount_factor: 0.95
  model:
    hidden_sizes: [256]
    activation: relu
  collect:
    steps_per_env: 4
  explore:
    epsilon: [[0, 1], [10%, 0.05]]
  learn:
    batch_size: 128
    updates_per_step: 0.25
    warmup_steps: 500
    learning_rate: 1e-3
    grad_clip: 10
    target_period: 200
replay:
  size: 1_000_000
her:
  strategy: future
  copies: 4
