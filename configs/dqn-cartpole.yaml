# DQN tuned for CartPole-v1
env:
  id: CartPole-v1
run:
  env_steps: 50_000
policy:
  type: dqn
  nstep: 7
  model:
    hidden_sizes: [128, 128]
    norm: layer
  collect:
    steps_per_env: 64
  explore:
    epsilon: [[0, 1], [16%, 0.3]]  # so that replay keeps states far from the centre
  learn:
    batch_size: 128
    updates_per_step: 0.5
    learning_rate: [[0, 1e-3], [100%, 0]]
    target_period: 256
replay:
  size: 100_000
