# PPO with a fading RND bonus on MountainCar, where chance never reaches the flag
env:
  id: MountainCar-v0
  num_envs: 16
run:
  env_steps: 150_000
policy:
  type: ppo
  gae_lambda: 0.98
  normalize:
    observations: true
    rewards: true
  collect:
    steps_per_env: 64
  learn:
    batch_size: 256
    epochs: 6
    learning_rate: 2e-3
reward_model:
  type: rnd
  weight: [[0, 20], [60%, 0]]
