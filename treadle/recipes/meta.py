"""Adapt to each task, and train through the adaptation: MAML in the environment's tasks, MB-MPO in learned models."""

from typing import Any

from engine import ConfigError, ReplayBuffer, task
from middleware import (
    ContextExchanger,
    ModelExchanger,
    ModelTasks,
    StepCollector,
    TaskCollector,
    adapted_exploration,
    data_pusher,
    dynamics_trainer,
    imagined_task_sampler,
    make_reward_model,
    normalizer_updater,
    postprocessor,
    trainer,
    update_loop,
)
from policies import Policy


def use_meta_learning(cfg: Any, policy: Policy, envs: Any) -> None:
    if make_reward_model(cfg, envs) is not None:
        raise ConfigError(
            f"reward_model: {type(policy).__name__} adapts to the rewards that it finds, before a model could change "
            "them. Set reward_model.type=none."
        )
    task.use(ModelExchanger(policy))
    (_use_real_tasks if policy.adapts_to_tasks else _use_model_tasks)(cfg, policy, envs)


def _use_real_tasks(cfg: Any, policy: Policy, envs: Any) -> None:
    task.use(TaskCollector(cfg, policy, envs))
    task.use(ContextExchanger())
    if policy.normalizer is not None:
        task.use(normalizer_updater(policy))
    task.use(postprocessor(cfg, policy))
    task.use(trainer(cfg, policy))


def _use_model_tasks(cfg: Any, policy: Policy, envs: Any) -> None:
    if not cfg.get("mb_mpo"):
        raise ConfigError(f"{type(policy).__name__} has no tasks to adapt to. Start from the preset maml or mb-mpo.")
    buffer_ = ReplayBuffer(cfg.mb_mpo.replay_size)
    models = ModelTasks(cfg, buffer_, policy)
    task.use(adapted_exploration(cfg, models))
    task.use(ContextExchanger(fields=["collect_kwargs"]))
    task.use(StepCollector(cfg, policy, envs))
    task.use(ContextExchanger())
    if policy.normalizer is not None:
        task.use(normalizer_updater(policy))
    task.use(data_pusher(cfg, buffer_))
    task.use(dynamics_trainer(cfg, models))
    task.use(update_loop(cfg, imagined_task_sampler(models, policy), trainer(cfg, policy)))
