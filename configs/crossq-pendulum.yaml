# CrossQ, tuned to swing up Pendulum
extends: sac-pendulum
run:
  env_steps: 12_000
policy:
  type: crossq
  model:
    critic_hidden_sizes: [64, 64]
  learn:
    actor_period: 2
