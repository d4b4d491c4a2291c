"""Collect, then train on what was just collected: PG, PPO, A2C, IMPALA and APPO."""

from typing import Any

from engine import load_dataset, task
from middleware import (
    ContextExchanger,
    ModelExchanger,
    batch_accumulator,
    make_reward_model,
    normalizer_updater,
    postprocessor,
    reward_estimator,
    self_imitation_trainer,
    trainer,
)
from policies import Policy
from treadle.recipes.collecting import collector_for


def use_on_policy(cfg: Any, policy: Policy, envs: Any) -> None:
    task.use(ModelExchanger(policy))
    task.use(collector_for(cfg, policy, envs))
    task.use(ContextExchanger())
    if (reward_model := make_reward_model(cfg, envs)) is not None:
        task.use(reward_estimator(cfg, reward_model))
    if policy.normalizer is not None:
        task.use(normalizer_updater(policy))
    task.use(postprocessor(cfg, policy))
    if policy.tolerates_lag and cfg.policy.learn.get("batch_size"):  # rows that wait for a full batch grow stale
        task.use(batch_accumulator(cfg))
    task.use(trainer(cfg, policy))
    if cfg.get("sil"):
        preloads = cfg.sil.preload and task.has_role(task.role.LEARNER)
        task.use(self_imitation_trainer(cfg, policy, load_dataset(cfg.data, envs) if preloads else None))
