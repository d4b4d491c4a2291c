# Double, dueling, 3-step DQN, for Discrete actions
run:
  env_steps: 50_000
policy:
  type: dqn
  nstep: 3
