# PQN on Atari, with the standard preprocessing and CleanRL's settings
env:
  type: envpool
  id: Pong-v5  # four grey frames of 84 by 84, each action held for four frames, and up to 30 no-ops at the start
  num_envs: 8
  kwargs:  # evaluation plays whole games, for their score
    episodic_life: true
    reward_clip: true
run:
  env_steps: 10_000_000
eval:
  every: 250_000
policy:
  type: pqn
  model:
    init: orthogonal
  explore:
    epsilon: [[0, 1], [10%, 0.01]]
  learn:
    batch_size: 256
    learning_rate: [[0, 2.5e-4], [100%, 0]]
