# RLtools' own PPO benchmark: 299k steps and 2,336 updates
env:
  id: Pendulum-v1
  num_envs: 4
run:
  env_steps: 299_008
  compile: true
eval:
  every: null
policy:
  type: ppo
  discount_factor: 0.9
  gae_lambda: 0.95
  normalize:
    observations: true
  model:
    hidden_sizes: [64, 64]
    activation: relu
    initial_std: 2.0
  collect:
    steps_per_env: 1024
  learn:
    batch_size: 256
    epochs: 2
    learning_rate: 1e-3
    clip_range: 0.2
