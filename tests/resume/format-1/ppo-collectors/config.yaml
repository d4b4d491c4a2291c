seed: 0
env:
  type: gymnasium
  id: CartPole-v1
  num_envs: 2
  subprocess: false
  kwargs: {}
  wrappers: []
  frame_stack: 2
  mask_from_info: true
  info_keys: []
run:
  env_steps: 200
  name: ppo-cartpole
  device: cpu
  compile: false
  threads: 1
  checkpoint_every: null
  checkpoint_seconds: 300.0
  keep_checkpoints: 5
  log_every: 100
  collectors: 2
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
  type: ppo
  discount_factor: 0.98
  model:
    type: null
    kwargs: {}
    compile: false
    encoder: auto
    hidden_sizes:
    - 8
    activation: tanh
    memory: lstm
    memory_size: 4
  normalize:
    observations: true
    rewards: true
  collect:
    steps_per_env: 13
    episodes: null
  learn:
    learning_rate:
    - - 0
      - 0.001
    - - 100%
      - 0.0
    adam_epsilon: 1.0e-05
    grad_clip: 0.5
    batch_size: 16
    epochs: 2
    kl_weight: 0.2
    kl_target: 0.01
    clip_range:
    - - 0
      - 0.2
    - - 100%
      - 0.0
    value_weight: 0.5
    value_clip: null
    entropy_weight: 0.0
    standardize_advantages: true
    sequence_length: 16
  gae_lambda: 0.8
  bonus_head: null
reward_model:
  type: none
