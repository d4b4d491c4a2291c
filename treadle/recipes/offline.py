"""Train on draws from a dataset: BC, MARWIL and CQL."""

from typing import Any

from engine import Dataset, task
from middleware import (
    ModelExchanger,
    dataset_sampler,
    make_reward_model,
    nstep_reward_enhancer,
    reward_estimator,
    trainer,
)
from middleware.reward_models.combined import observe_recorded
from policies import Policy


def use_offline(cfg: Any, policy: Policy, dataset: Dataset) -> None:
    task.use(ModelExchanger(policy))
    task.use(dataset_sampler(cfg, dataset, policy))
    if (reward_model := make_reward_model(cfg, dataset)) is not None:
        if hasattr(reward_model, "observe"):
            for trajectories in dataset.fragments(cfg.policy.discount_factor):
                observe_recorded(reward_model, trajectories)
        task.use(reward_estimator(cfg, reward_model))
    if cfg.policy.get("nstep", 1) > 1:
        task.use(nstep_reward_enhancer(cfg))
    task.use(trainer(cfg, policy))
