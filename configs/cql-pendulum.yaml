# CQL, tuned for Pendulum episodes of mixed quality in data.source
extends: cql
env:
  id: Pendulum-v1
run:
  env_steps: 10_000
eval:
  episodes: 100
policy:
  discount_factor: 0.98
  model:
    hidden_sizes: [64, 64]
  learn:
    batch_size: 128
    learning_rate: 2e-3
    actor_learning_rate: 1e-3
    target_tau: 0.01
    conservative_weight: 1
    action_samples: 4
