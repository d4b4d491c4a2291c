# A team's Q-value as a monotonic mix of its agents', on a foraging game with a common reward
extends: vdn
policy:
  type: qmix
