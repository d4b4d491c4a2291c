# Masked PPO in self-play on PettingZoo's tic-tac-toe
env:
  type: pettingzoo
  id: pettingzoo.classic.tictactoe_v3
  num_envs: 16
run:
  env_steps: 100_000
policy:
  type: ppo
  collect:
    steps_per_env: 64
  learn:
    learning_rate: 2e-3
    batch_size: 256
    epochs: 4
    entropy_weight: 0.1
