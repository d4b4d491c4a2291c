"""One part of each kind. pyproject.toml gives them their short names."""

import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from engine import Batch, Context, Envs, Middleware, Role, replace_columns, stage
from middleware import (
    ContextExchanger,
    EpisodeCollector,
    ModelExchanger,
    make_reward_model,
    postprocessor,
    reward_estimator,
    trainer,
)
from policies import PGPolicy, Policy
from treadle import Config


@stage(roles=[Role.LEARNER], reads=["train_data"], writes=["train_data"])
def jitter(scale: float = 0.1) -> Middleware:
    """Train on observations with Gaussian noise."""

    def add_noise(ctx: Context) -> None:
        if (batch := ctx.train_data) is not None:
            ctx.train_data = replace_columns(batch, obs=batch.obs + scale * torch.randn_like(batch.obs))

    return add_noise


def plain(cfg: Config, policy: Policy, envs: Envs) -> list[Middleware]:
    """Collect whole episodes, and train on them."""
    model = make_reward_model(cfg, envs)
    return [
        ModelExchanger(policy),
        EpisodeCollector(cfg, policy, envs),
        ContextExchanger(),
        *([] if model is None else [reward_estimator(cfg, model)]),
        postprocessor(cfg, policy),
        trainer(cfg, policy),
    ]


class FourierEncoder(nn.Module):
    """Sines and cosines of a learned projection."""

    def __init__(self, observation_space: Box, features: int = 32) -> None:
        super().__init__()
        self.projection = nn.Linear(observation_space.shape[0], features)

    def forward(self, obs: Tensor) -> Tensor:
        angles = self.projection(obs)
        return torch.cat([angles.sin(), angles.cos()], dim=1)


def smoothness(batch: Batch, power: float = 2.0) -> Tensor:
    """A penalty for how far the observation moves in one step."""
    return -((batch.next_obs - batch.obs).abs() ** power).sum(dim=1)


NoisyPGPolicy = PGPolicy.with_updates("NoisyPGPolicy", defaults={"learn": {"entropy_weight": 0.01}})
