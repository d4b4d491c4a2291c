# 50k steps and 24,704 updates of plain DQN
env:
  id: CartPole-v1
run:
  env_steps: 50_000
  compile: true
eval:
  every: null
policy:
  type: dqn
  double: false
  dueling: false
  model:
    hidden_sizes: [256, 256]
    activation: relu
  collect:
    steps_per_env: 256
  explore:
    epsilon: [[0, 1], [16%, 0.04]]
  learn:
    batch_size: 64
    updates_per_step: 0.5
    warmup_steps: 1_000
    learning_rate: 2.3e-3
    grad_clip: 10
    target_period: 256
replay:
  size: 100_000
