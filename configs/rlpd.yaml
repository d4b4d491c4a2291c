# RLPD: SAC with ten LayerNorm critics, and half of each batch from the dataset in data.source
extends: droq
policy:
  critics: 10
  target_critics: 2
  model:
    dropout: 0
stages:
  mixed_sampler: {type: mixed_sampler, replace: replay_sampler}
