# PPO with a fading NGU bonus on MiniGrid's four rooms, which chance almost never crosses; needs the extra minigrid
env:
  id: MiniGrid-MultiRoom-N4-S5-v1
  num_envs: 16
  wrappers:
    - minigrid.wrappers:ImgObsWrapper
    - type: DtypeObservation  # the cells hold codes, not pixels
      kwargs: {dtype: float32}
run:
  env_steps: 300_000
eval:
  episodes: 100
  every: 50_000
policy:
  type: ppo
  model:
    hidden_sizes: [128, 128]
    activation: relu
  normalize:
    observations: true
    rewards: true
  collect:
    steps_per_env: 64
  learn:
    batch_size: 256
    epochs: 4
    learning_rate: 1e-3
    entropy_weight: 0.01
reward_model:
  type: ngu
  weight: [[0, 5e-4], [90%, 0]]  # with more, wandering pays better than finishing
