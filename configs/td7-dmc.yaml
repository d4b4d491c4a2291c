# TD7 on DM Control from states, through EnvPool: 200k frames, with each action repeated twice
extends: td7
env:
  type: envpool
  id: WalkerWalk-v1
  wrappers:
    - {type: RepeatAction, kwargs: {num_repeats: 2}}
run:
  env_steps: 100_000
eval:
  every: 12_500
  episodes: 10
policy:
  learn:
    warmup_steps: 5000
