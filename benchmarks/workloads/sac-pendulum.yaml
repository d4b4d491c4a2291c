# 6k steps and 5,900 updates of SAC
env:
  id: Pendulum-v1
run:
  env_steps: 6_000
  compile: true
eval:
  every: null
policy:
  type: sac
  model:
    hidden_sizes: [256, 256]
    activation: relu
  collect:
    steps_per_env: 1
  learn:
    batch_size: 256
    updates_per_step: 1
    warmup_steps: 100
    learning_rate: 1e-3
replay:
  size: 1_000_000
