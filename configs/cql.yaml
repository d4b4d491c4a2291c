# Conservative Q-learning on the dataset in data.source, for bounded continuous or Discrete actions
run:
  env_steps: 20_000
policy:
  type: cql
