# Never Give Up: R2D2 as a family of policies, from greedy to curious, with an episodic novelty bonus
extends: r2d2
policy:
  type: ngu
  family:
    size: 4
    discount_factor: 0.9
reward_model:
  type: ngu
