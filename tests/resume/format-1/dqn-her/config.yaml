seed: 0
env:
  type: gymnasium
  id: treadle.envs:BitFlip
  num_envs: 2
  subprocess: false
  kwargs:
    bits: 6
  wrappers: []
  frame_stack: 1
  mask_from_info: true
  info_keys: []
run:
  env_steps: 200
  name: dqn-her-bitflip
  device: cpu
  compile: false
  threads: 1
  checkpoint_every: null
  checkpoint_seconds: 300.0
  keep_checkpoints: 5
  log_every: 100
  collectors: 0
  evaluators: 0
  learners: 1
  cluster: null
  lockstep: null
  queue: 2
  timeout: 120.0
  restarts: 3
eval:
  every: 100
  episodes: 2
  num_envs: 10
  max_episode_steps: 10000
  stop_value: null
policy:
  type: dqn
  discount_factor: 0.95
  model:
    type: null
    kwargs: {}
    compile: false
    encoder: auto
    hidden_sizes:
    - 8
    activation: relu
  normalize:
    observations: false
    rewards: false
  collect:
    steps_per_env: 13
    episodes: null
  learn:
    learning_rate: 0.001
    adam_epsilon: 1.0e-08
    grad_clip: 10.0
    batch_size: 16
    updates_per_step: 0.25
    warmup_steps: 50
    target_period: 200
    target_period_unit: env_steps
    target_tau: 1.0
  nstep: 3
  explore:
    epsilon:
    - - 0
      - 1.0
    - - 2000
      - 0.1
  epsilon_ladder: null
  double: true
  dueling: true
replay:
  size: 500
  prioritized: true
  alpha: 0.6
  beta: null
her:
  strategy: future
  copies: 4
  episode_size: null
  terminal_reward: null
reward_model:
  type: rnd
  weight: 1.0
  mode: null
  hidden_sizes:
  - 8
  features: 4
  learning_rate: 0.001
  batch_size: 256
  discount_factor: 0.99
