"""Collectors compute the gradients of their own rollouts: A3C."""

from typing import Any

from engine import ConfigError, task
from middleware import (
    ContextExchanger,
    ModelExchanger,
    gradient_applier,
    gradient_worker,
    make_reward_model,
    normalizer_updater,
    reward_estimator,
)
from policies import Policy
from treadle.recipes.collecting import collector_for


def use_gradient_workers(cfg: Any, policy: Policy, envs: Any) -> None:
    task.use(ModelExchanger(policy))
    task.use(collector_for(cfg, policy, envs))
    for each in gradient_stages(cfg, policy, envs):
        task.use(each)
    task.use(ContextExchanger())
    if policy.normalizer is not None:
        task.use(normalizer_updater(policy))
    task.use(gradient_applier(policy))


def gradient_stages(cfg: Any, policy: Policy, envs: Any) -> list[Any]:
    """A collector's, after it has collected."""
    if (reward_model := make_reward_model(cfg, envs)) is None:
        return [gradient_worker(policy)]
    if cfg.run.collectors:
        raise ConfigError(
            f"reward_model: {type(policy).__name__}'s collectors send gradients, so the learner has no rewards "
            "to change. Use a2c or impala, or set run.collectors=0."
        )
    return [reward_estimator(cfg, reward_model), gradient_worker(policy)]
