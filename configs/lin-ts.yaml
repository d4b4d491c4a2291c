# Linear Thompson sampling, a contextual bandit over fixed arms or items
env:
  id: treadle.envs:LinearBandit
  info_keys: [regret]
run:
  env_steps: 3_000
  log_every: 100
eval:
  episodes: 200
policy:
  type: lin-ts
