# DQN on an environment that waits 5 ms for each step, as for a remote simulator
env:
  id: waiting:WaitingCartPole
run:
  env_steps: 8_000
eval:
  every: null
  episodes: 1
policy:
  type: dqn
  collect:
    steps_per_env: 16
  learn:
    updates_per_step: 0.125
