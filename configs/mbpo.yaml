# MBPO: SAC on rows that an ensemble of learned models imagines, sized for small tasks such as Pendulum
extends: sac
run:
  env_steps: 2_000
  log_every: 250
policy:
  discount_factor: 0.98
  model:
    hidden_sizes: [64, 64]
  learn:
    learning_rate: 1e-3
    updates_per_step: 20
    warmup_steps: 250
mbpo:
  model:
    hidden_sizes: [64, 64]
    learning_rate: 3e-3
