import numpy as np
from gymnasium import spaces

from engine.data.columns import Columns, concatenate
from engine.envs.spaces import SpaceReader

VECTOR = spaces.Box(-1, 1, (3,))
THREE = spaces.Discrete(3)


def observations(space, rows, seed=0):
    space.seed(seed)
    return concatenate([SpaceReader(space).one(space.sample()) for _ in range(rows)])


def random_batch(policy, rows=32, seed=0):
    """Random transitions, with the policy's own actions and extra columns, ready to train on."""
    rng = np.random.default_rng(seed)
    obs = observations(policy.observation_space, rows, seed)
    action, _, extras = policy.compute_actions(obs)
    terminated = rng.random(rows) < 0.2
    columns = Columns(
        obs=obs,
        action=action,
        reward=rng.standard_normal(rows, np.float32),
        next_obs=observations(policy.observation_space, rows, seed + 1000),
        terminated=terminated,
        truncated=np.zeros(rows, bool),
        discount=np.float32(0.9) * ~terminated,
        weight=rng.random(rows, np.float32),
        **extras,
    )
    return policy.postprocess_trajectory(columns)
