"""Train on draws from a dataset: BC, MARWIL and CQL."""

from engine import Dataset, Middleware
from middleware import (
    ModelExchanger,
    dataset_sampler,
    make_reward_model,
    nstep_reward_enhancer,
    reward_estimator,
    trainer,
)
from policies import Policy
from treadle import Config


def offline(cfg: Config, policy: Policy, dataset: Dataset) -> list[Middleware]:
    stages: list[Middleware] = [ModelExchanger(policy), dataset_sampler(cfg, dataset, policy)]
    if (reward_model := make_reward_model(cfg, dataset, policy=policy)) is not None:
        stages.append(reward_estimator(cfg, reward_model, dataset=dataset))
    if cfg.policy.get("nstep", 1) > 1:
        stages.append(nstep_reward_enhancer(cfg))
    return [*stages, trainer(cfg, policy)]
