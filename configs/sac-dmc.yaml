# SAC on DM Control from states, through EnvPool: 200k frames, with each action repeated twice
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
  type: sac
  twin: false  # no episode terminates, and the lower of two values slows learning
  normalize:
    observations: true  # the joints' speeds are tens of times their angles
  learn:
    batch_size: 128
    learning_rate: 1e-3
    target_tau: 0.01
    warmup_steps: 2500
    temperature: 0.1
replay:
  size: 100_000
