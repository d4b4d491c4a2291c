# The RL Zoo's DQN for Acrobot
extends: ../workloads/dqn-cartpole.yaml
env:
  id: Acrobot-v1
run:
  env_steps: 100_000
policy:
  collect:
    steps_per_env: 4
  explore:
    epsilon: [[0, 1], [12%, 0.1]]
  learn:
    batch_size: 128
    updates_per_step: 1
    warmup_steps: 0
    learning_rate: 6.3e-4
    target_period: 250
replay:
  size: 50_000
