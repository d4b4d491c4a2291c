# MAML, for an environment with sample_tasks and set_task; by default, finding a hidden goal in the plane
env:
  id: treadle.envs:Navigation
  num_envs: 10
run:
  env_steps: 240_000
eval:
  every: 80_000
policy:
  type: maml
  learn:
    learning_rate: 3e-3
    inner_learning_rate: 0.3
