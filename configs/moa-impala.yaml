# IMPALA with a reward for influencing the other agents, on the commons game
extends: impala
env:
  type: pettingzoo
  id: treadle.games.commons
agents:
  mapping: separate
policy:
  type: moa-impala
