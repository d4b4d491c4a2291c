# TD3 in a learned latent space, for hybrid actions: a Discrete choice with continuous parameters
env:
  id: treadle.envs:Quartile
run:
  env_steps: 10_000
policy:
  type: td3-vae
  model:
    hidden_sizes: [64, 64]
  explore:
    sigma: 0.2
    epsilon: 0.1
  vae:
    centring_weight: 0.1
  learn:
    updates_per_step: 0.5
