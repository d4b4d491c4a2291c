# TD3+BC on the dataset in data.source, for bounded continuous actions
run:
  env_steps: 50_000
policy:
  type: td3-bc
