# DQN fed by collectors that each explore with their own epsilon, through prioritised n-step replay
run:
  env_steps: 100_000
  collectors: 4
policy:
  type: dqn
  nstep: 5
  epsilon_ladder: 7
  model:
    hidden_sizes: [128, 128]
  collect:
    steps_per_env: 50
  explore:
    epsilon: 0.7  # from the paper's 0.4, three of these four collectors would hardly explore
  learn:
    batch_size: 128
    updates_per_step: 0.25
    learning_rate: [[0, 1e-3], [100%, 0]]
    target_period: 250
replay:
  size: 100_000
  prioritized: true
