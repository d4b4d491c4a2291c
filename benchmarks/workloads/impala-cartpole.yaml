# IMPALA with one learner and two collectors, on batches of 500 steps
env:
  id: CartPole-v1
  num_envs: 10
run:
  env_steps: 150_000
  collectors: 2
eval:
  every: null
policy:
  type: impala
  model:
    hidden_sizes: [64, 64]
    activation: tanh
  collect:
    steps_per_env: 50
  learn:
    batch_size: 500
    learning_rate: 5e-4
