# PPO with a reward for influencing the other agents, on the commons game
extends: ppo
env:
  type: pettingzoo
  id: treadle.games.commons
agents:
  mapping: separate
policy:
  type: moa-ppo
