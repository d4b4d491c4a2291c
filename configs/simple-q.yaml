# Q-learning with replay and a target network, for Discrete actions
run:
  env_steps: 50_000
policy:
  type: simple-q
