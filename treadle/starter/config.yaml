# `treadle explain config.yaml` draws the pipeline, and with --config shows every setting.
extends: ppo-cartpole
env:
  id: CartPole-v1  # any Gymnasium id, or my_module:make_env
run:
  env_steps: 50_000
stages:
  jitter:  # treadle compare config.yaml stages.jitter.kwargs.scale=0,0.01,0.1
    type: my_parts:jitter
    before: trainer
    kwargs: {scale: 0.01}
reward_model:  # treadle compare config.yaml reward_model.weight=0,1
  type: my_parts:VisitCounts
  kwargs: {cell_size: 0.5}
  weight: 0.1
