# TD3: DDPG with twin critics, a smoothed target and a delayed actor
env:
  id: Pendulum-v1
run:
  env_steps: 20_000
policy:
  type: td3
