# DQN whose acting and learning cost about the same: the case for one collector beside the learner
env:
  id: CartPole-v1
run:
  env_steps: 200_000
  compile: true
eval:
  every: null
policy:
  type: dqn
  model:
    hidden_sizes: [256, 256]
  collect:
    steps_per_env: 64
  learn:
    batch_size: 64
    updates_per_step: 0.125
replay:
  size: 100_000
