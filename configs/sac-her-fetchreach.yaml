# SAC with hindsight replay, moving a robot arm to a goal. Needs the extra `robotics`
env:
  id: FetchReach-v4
run:
  env_steps: 20_000
eval:
  episodes: 100
policy:
  type: sac
  discount_factor: 0.95
  model:
    hidden_sizes: [64, 64]
  normalize:
    observations: true
  learn:
    learning_rate: 1e-3
her:
  strategy: future
  copies: 4
