# SimBa on DM Control from states, through EnvPool: 50k frames, and a critic half as wide as the paper's
env:
  type: envpool
  id: WalkerWalk-v1
  wrappers:
    - {type: RepeatAction, kwargs: {num_repeats: 2}}
run:
  env_steps: 25_000
eval:
  every: 5000
  episodes: 10
policy:
  type: simba
  model:
    critic_hidden_sizes: [256, 256]
  learn:
    learning_rate: 3e-4
    warmup_steps: 2500
