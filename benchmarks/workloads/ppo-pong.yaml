# 3k steps and 48 updates of PPO with the standard CNN, where the network counts
env:
  id: atari:pong
  num_envs: 8
run:
  env_steps: 3_072
  compile: true
eval:
  every: null
  episodes: 1
  num_envs: 1
policy:
  type: ppo
  collect:
    steps_per_env: 128
  learn:
    batch_size: 256
    epochs: 4
    learning_rate: 2.5e-4
    clip_range: 0.1
    entropy_weight: 0.01
