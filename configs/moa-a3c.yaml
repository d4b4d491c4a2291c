# A3C with a reward for influencing the other agents, on the commons game
extends: a3c
env:
  type: pettingzoo
  id: treadle.games.commons
agents:
  mapping: separate
policy:
  type: moa-a3c
