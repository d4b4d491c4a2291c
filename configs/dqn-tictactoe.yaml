# DQN in self-play against a pool of its past policies, on PettingZoo's tic-tac-toe
env:
  type: pettingzoo
  id: pettingzoo.classic.tictactoe_v3
  num_envs: 64
run:
  env_steps: 500_000
policy:
  type: dqn
  discount_factor: 0.9
  model:
    hidden_sizes: [128, 128]
  explore:
    epsilon: [[0, 1], [10%, 0.5], [100%, 0.3]]  # so that it goes on meeting the rare openings
  learn:
    batch_size: 256
    updates_per_step: 0.06
    learning_rate: [[0, 2e-3], [100%, 0]]
    target_period: 2000
replay:
  size: 400_000
stages:
  self_play:
    type: SelfPlayCollector
    replace: StepCollector
    kwargs: {every: 25_000, size: 4, past_share: 0.25}
