# `treadle explain config.yaml --config` shows every setting.
env:
  id: CartPole-v1  # any Gymnasium id, or my_module:make_env
  num_envs: 8
run:
  env_steps: 50_000
policy:
  type: ppo
  discount_factor: 0.98
  gae_lambda: 0.8
  collect:
    steps_per_env: 32
  learn:
    batch_size: 256
    epochs: 20
    learning_rate: [[0, 1e-3], [100%, 0]]  # a schedule, from the first step to the last
