# CartPole with every part of this package.
extends: pg
env: {id: CartPole-v1}
recipe: {type: plain}
stages:
  jitter: {type: jitter, before: trainer, kwargs: {scale: 0.01}}
policy:
  type: noisy-pg
  model:
    encoder: {type: fourier, kwargs: {features: 16}}
reward_model: {type: smoothness, weight: 0.1}
