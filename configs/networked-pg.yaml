# Policy gradients of private rewards, shared between neighbours on a ring
env:
  type: pettingzoo
  id: treadle.games.arms
  num_envs: 8
run:
  env_steps: 8_000
agents:
  mapping: separate
policy:
  type: networked-pg
  collect:
    steps_per_env: 2
