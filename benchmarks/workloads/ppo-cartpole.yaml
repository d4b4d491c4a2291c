# 100k steps and 7,820 updates of PPO
env:
  id: CartPole-v1
  num_envs: 8
run:
  env_steps: 100_000
  compile: true
eval:
  every: null
policy:
  type: ppo
  discount_factor: 0.98
  gae_lambda: 0.8
  model:
    hidden_sizes: [64, 64]
    activation: tanh
  collect:
    steps_per_env: 32
  learn:
    batch_size: 256
    epochs: 20
    learning_rate: 1e-3
    clip_range: 0.2
    grad_clip: 0.5
