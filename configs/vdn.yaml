# A team's Q-value as the sum of its agents', on a foraging game with a common reward
env:
  type: pettingzoo
  id: treadle.games.foraging
  num_envs: 8
run:
  env_steps: 50_000
policy:
  type: vdn
  discount_factor: 0.8  # at 0.9, QMIX overestimates here
  model:
    norm: layer
  normalize:
    rewards: true  # or the first weights' values drown rewards this small
  explore:
    epsilon: [[0, 1], [20%, 0.1]]
  learn:
    batch_size: 64
    updates_per_step: 0.25
    learning_rate: 1e-3
    target_period: 200
