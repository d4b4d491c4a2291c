# Implicit Q-learning on the dataset in data.source, for bounded continuous or Discrete actions
run:
  env_steps: 50_000
policy:
  type: iql
  learn:
    actor_learning_rate: [[0, 3e-4], [25%, 2.56e-4], [50%, 1.5e-4], [75%, 4.4e-5], [100%, 0]] # a cosine
