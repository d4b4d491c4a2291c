# The RL Zoo's PPO for CartPole
extends: ../workloads/ppo-cartpole.yaml
policy:
  learn:
    learning_rate: [[0, 1e-3], [100%, 0]]
    clip_range: [[0, 0.2], [100%, 0]]
