# Behaviour cloning of the dataset in data.source, for any actions
run:
  env_steps: 20_000
policy:
  type: bc
