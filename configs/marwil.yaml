# MARWIL: cloning of the dataset in data.source that favours the actions that did well
run:
  env_steps: 50_000
policy:
  type: marwil
