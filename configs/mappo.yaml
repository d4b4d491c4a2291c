# PPO with a critic that sees every agent, on simple_spread
env:
  type: pettingzoo
  id: mpe2.simple_spread_v4
  num_envs: 8
run:
  env_steps: 50_000
policy:
  type: mappo
  discount_factor: 0.9
  collect:
    steps_per_env: 100
  learn:
    batch_size: 200
