# A2C with self-imitation: it replays the past actions that did better than it expected
extends: a2c
sil:
  updates: 4
