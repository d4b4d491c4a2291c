# Q-learning on fresh rollouts, with lambda returns and layer normalisation, tuned for CartPole-v1 and Acrobot-v1
env:
  num_envs: 16
run:
  env_steps: 500_000
policy:
  type: pqn
  model:
    hidden_sizes: [120, 84]
  collect:
    steps_per_env: 32
  explore:
    epsilon: [[0, 1], [20%, 0.2]]  # so that rollouts keep reaching the states where it could fail
  learn:
    epochs: 2
    learning_rate: [[0, 1e-3], [100%, 0]]
