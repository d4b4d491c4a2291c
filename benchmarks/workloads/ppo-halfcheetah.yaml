# 20k steps and 3,200 updates of PPO, where the simulator counts
env:
  id: HalfCheetah-v5
run:
  env_steps: 20_480
  compile: true
eval:
  every: null
  episodes: 2
  num_envs: 2
policy:
  type: ppo
  model:
    hidden_sizes: [64, 64]
    activation: tanh
