# A2C with a critic that sees every agent, on simple_spread
env:
  type: pettingzoo
  id: mpe2.simple_spread_v4
  num_envs: 8
run:
  env_steps: 50_000
policy:
  type: ca2c
  discount_factor: 0.9
  gae_lambda: 0.8
  normalize:
    rewards: true
  model:
    activation: relu
  collect:
    steps_per_env: 10
  learn:
    learning_rate: [[0, 2e-3], [100%, 0]]
    entropy_weight: 0
