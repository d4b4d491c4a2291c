"""Collectors compute the gradients of their own rollouts: A3C."""

from typing import Any

from engine import ConfigError, task
from middleware import (
    ContextExchanger,
    EpisodeCollector,
    ModelExchanger,
    StepCollector,
    gradient_applier,
    gradient_worker,
    make_reward_model,
    normalizer_updater,
    reward_estimator,
)
from policies import Policy


def use_gradient_workers(cfg: Any, policy: Policy, envs: Any) -> None:
    whole_episodes = policy.trains_on == "episodes" or cfg.policy.collect.episodes
    task.use(ModelExchanger(policy))
    task.use((EpisodeCollector if whole_episodes else StepCollector)(cfg, policy, envs))
    if (reward_model := make_reward_model(cfg, envs)) is not None:
        if cfg.run.collectors:
            raise ConfigError(
                f"reward_model: {type(policy).__name__}'s collectors send gradients, so the learner has no rewards "
                "to change. Use a2c or impala, or set run.collectors=0."
            )
        task.use(reward_estimator(cfg, reward_model))
    task.use(gradient_worker(policy))
    task.use(ContextExchanger())
    if policy.normalizer is not None:
        task.use(normalizer_updater(policy))
    task.use(gradient_applier(policy))
