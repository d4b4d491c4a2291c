# The network and rollouts of dqn-cartpole, with an update ratio at which acting and learning cost about the same
env:
  id: CartPole-v1
run:
  env_steps: 300_000
  compile: true
eval:
  every: null
policy:
  type: dqn
  double: false
  dueling: false
  model:
    hidden_sizes: [256, 256]
  collect:
    steps_per_env: 256
  learn:
    batch_size: 64
    updates_per_step: 0.1
    learning_rate: 1e-3
replay:
  size: 100_000
