"""Adapt to each task, and train through the adaptation: MAML in the environment's tasks, MB-MPO in learned models."""

from engine import ConfigError, Envs, Middleware, ReplayBuffer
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
    postprocessor,
    trainer,
    update_loop,
)
from policies import Policy
from treadle import Config
from treadle.recipes.common import normalizing, rewarding


def tasks(cfg: Config, policy: Policy, envs: Envs) -> list[Middleware]:
    _refuse_reward_model(cfg, policy, envs)
    return [
        ModelExchanger(policy),
        TaskCollector(cfg, policy, envs),
        ContextExchanger(),
        *normalizing(policy),
        postprocessor(cfg, policy),
        trainer(cfg, policy),
    ]


def model_tasks(cfg: Config, policy: Policy, envs: Envs) -> list[Middleware]:
    _refuse_reward_model(cfg, policy, envs)
    if not cfg.get("mb_mpo"):
        raise ConfigError(f"{type(policy).__name__} has no tasks to adapt to. Start from the preset maml or mb-mpo.")
    buffer_ = ReplayBuffer(cfg.mb_mpo.replay_size)
    models = ModelTasks(cfg, buffer_, policy)
    return [
        ModelExchanger(policy),
        adapted_exploration(cfg, models),
        ContextExchanger(fields=["collect_kwargs"]),
        StepCollector(cfg, policy, envs),
        ContextExchanger(),
        *normalizing(policy),
        data_pusher(cfg, buffer_),
        dynamics_trainer(cfg, models),
        update_loop(cfg, imagined_task_sampler(models, policy), trainer(cfg, policy)),
    ]


def _refuse_reward_model(cfg: Config, policy: Policy, envs: Envs) -> None:
    if rewarding(cfg, policy, envs):
        raise ConfigError(
            f"reward_model: {type(policy).__name__} adapts to the rewards that it finds, before a model could change "
            "them. Set reward_model.type=none."
        )
