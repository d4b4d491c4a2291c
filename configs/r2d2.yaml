# Recurrent DQN on prioritised sequences, for Discrete actions. These are short, to suit small tasks
run:
  env_steps: 50_000
policy:
  type: r2d2
  discount_factor: 0.99
  sequence:
    length: 8
    burn_in: 4
  learn:
    learning_rate: 1e-3
replay:
  prioritized: true
