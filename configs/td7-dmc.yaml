# TD7 on DM Control from states, through EnvPool: 200k frames, with networks and batches half the paper's size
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
  model:
    hidden_sizes: [128, 128]
    embedding_size: 128
  normalize:
    observations: true  # the joints' speeds are tens of times their angles
  assessment: null  # a policy checkpoint needs inputs that stay as they were
  collect:
    steps_per_env: 4
  learn:
    batch_size: 128
    learning_rate: 1e-3
    target_period: 100
    warmup_steps: 5000
