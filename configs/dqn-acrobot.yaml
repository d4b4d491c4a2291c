# Distributional DQN tuned for Acrobot-v1
env:
  id: Acrobot-v1
run:
  env_steps: 100_000
eval:
  episodes: 100
policy:
  type: dqn
  nstep: 3
  distributional: {low: -100, high: 0}
  normalize:
    observations: true
  model:
    hidden_sizes: [256, 256]
  collect:
    steps_per_env: 16
  explore:
    epsilon: [[0, 1], [12%, 0.05]]
  learn:
    batch_size: 128
    updates_per_step: 0.5
    learning_rate: [[0, 6.3e-4], [100%, 0]]
    target_period: 250
