# PPO with an RND novelty bonus, opening a 20-step combination lock
env:
  id: treadle.envs:Lock
  num_envs: 8
  kwargs:
    length: 20
run:
  env_steps: 150_000
policy:
  type: ppo
  bonus_head:
    env_weight: 2
    bonus_weight: 1
  collect:
    steps_per_env: 64
  learn:
    batch_size: 128
    epochs: 4
    learning_rate: 1e-3
    entropy_weight: 0.01
reward_model:
  type: rnd
