# TQC, tuned to swing up Pendulum
extends: sac-pendulum
run:
  env_steps: 12_000
policy:
  type: tqc
