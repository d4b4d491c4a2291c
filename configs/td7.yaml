# TD7: TD3 with learned embeddings, LAP's priorities and a policy checkpoint
env:
  id: Pendulum-v1
run:
  env_steps: 50_000
policy:
  type: td7
replay:
  size: 100_000
  prioritized: true
  alpha: 0.4
  beta: 0
