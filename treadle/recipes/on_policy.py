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
    for each in on_policy_stages(cfg, policy, envs):
        task.use(each)


def on_policy_stages(cfg: Any, policy: Policy, envs: Any) -> list[Any]:
    """The learner's."""
    stages = []
    if (reward_model := make_reward_model(cfg, envs)) is not None:
        stages.append(reward_estimator(cfg, reward_model))
    if policy.normalizer is not None:
        stages.append(normalizer_updater(policy))
    stages.append(postprocessor(cfg, policy))
    if policy.tolerates_lag and cfg.policy.learn.get("batch_size"):  # rows that wait for a full batch grow stale
        stages.append(batch_accumulator(cfg))
    stages.append(trainer(cfg, policy))
    if cfg.get("sil"):
        preloads = cfg.sil.preload and task.has_role(task.role.LEARNER)
        stages.append(self_imitation_trainer(cfg, policy, load_dataset(cfg.data, envs) if preloads else None))
    return stages
