# DroQ, tuned to swing up Pendulum
extends: sac-pendulum
run:
  env_steps: 3000
policy:
  type: droq
  learn:
    batch_size: 128
    warmup_steps: 600
    updates_per_step: 10
    actor_period: 5
