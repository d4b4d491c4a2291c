# MB-MPO: MAML across an ensemble of learned models, sized for small tasks, with Pendulum's reward function
env:
  id: Pendulum-v1
  num_envs: 5
run:
  env_steps: 4_000
  log_every: 200
policy:
  type: mb-mpo
  discount_factor: 0.95
  collect:
    steps_per_env: 40
  learn:
    learning_rate: 3e-3
mb_mpo:
  reward: treadle.envs:pendulum_reward
  horizon: 40
  starts: visited
  model:
    hidden_sizes: [64, 64]
    learning_rate: 3e-3
