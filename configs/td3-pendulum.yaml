# TD3, tuned to swing up Pendulum
extends: td3
eval:
  episodes: 100
policy:
  discount_factor: 0.98
  model:
    hidden_sizes: [64, 64]
  learn:
    learning_rate: [[0, 2e-3], [100%, 2e-4]]
    target_tau: 0.02
