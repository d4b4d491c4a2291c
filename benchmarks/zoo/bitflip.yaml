# The RL Zoo has no settings for BitFlip, so these are the workload's, for longer
extends: ../workloads/her-bitflip.yaml
run:
  env_steps: 40_000
policy:
  explore:
    epsilon: [[0, 1], [2_000, 0.05]]
