# A2C with a critic that sees every agent, on simple_spread
env:
  type: pettingzoo
  id: mpe2.simple_spread_v4
  num_envs: 8
policy:
  type: ca2c
