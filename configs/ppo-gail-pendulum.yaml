# PPO that learns Pendulum from the demonstrations in data.source, and never sees its reward
env:
  id: Pendulum-v1
  num_envs: 8
run:
  env_steps: 150_000
eval:
  episodes: 100
policy:
  type: ppo
  discount_factor: 0.95
  normalize:
    observations: true
    rewards: true
  collect:
    steps_per_env: 200
  learn:
    batch_size: 200
    epochs: 10
    entropy_weight: 0.05  # or the policy stops exploring, and cannot come back from a bad turn
    learning_rate: [[0, 2e-3], [100%, 1e-5]]
reward_model:
  type: gail
  learning_rate: 2e-3
  gradient_penalty: 0.1
