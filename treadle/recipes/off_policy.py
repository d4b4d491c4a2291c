"""Collect into replay, and train on draws from it: DQN, SAC, TD3 and their kin."""

from typing import Any

from engine import ReplayBuffer, task
from engine.envs.spaces import leaf_spaces
from middleware import (
    ContextExchanger,
    HerRewardModel,
    ModelExchanger,
    data_pusher,
    epsilon_ladder,
    her_data_enhancer,
    latent_action_enhancer,
    make_reward_model,
    mbpo_data_enhancer,
    normalizer_updater,
    nstep_reward_enhancer,
    replay_sampler,
    reward_estimator,
    trainer,
    update_loop,
)
from policies import Policy
from treadle.recipes.collecting import collector_for


def use_off_policy(cfg: Any, policy: Policy, envs: Any) -> None:
    task.use(ModelExchanger(policy))
    if steepness := cfg.policy.get("epsilon_ladder"):
        task.use(epsilon_ladder(policy, steepness))
    task.use(collector_for(cfg, policy, envs))
    task.use(ContextExchanger())
    for each in off_policy_stages(cfg, policy, envs):
        task.use(each)


def off_policy_stages(cfg: Any, policy: Policy, envs: Any) -> list[Any]:
    """The learner's."""
    buffer_ = ReplayBuffer(cfg.replay.size)
    if getattr(envs, "device", None) is not None:
        buffer_.store_as({path: leaf.dtype for path, leaf in leaf_spaces(envs.observation_space)})
    update = [_sampler(cfg, buffer_, policy, envs)]
    if (reward_model := make_reward_model(cfg, envs)) is not None:
        update.append(reward_estimator(cfg, reward_model))
    if cfg.policy.nstep > 1:
        update.append(nstep_reward_enhancer(cfg))
    if "vae" in cfg.policy:
        update.append(latent_action_enhancer(cfg, buffer_, policy))
    normalizing = [] if policy.normalizer is None else [normalizer_updater(policy)]
    return [*normalizing, data_pusher(cfg, buffer_), update_loop(cfg, *update, trainer(cfg, policy))]


def _sampler(cfg: Any, buffer_: ReplayBuffer, policy: Policy, envs: Any) -> Any:
    if cfg.get("mbpo"):
        return mbpo_data_enhancer(cfg, buffer_, policy)
    return her_data_enhancer(cfg, buffer_, HerRewardModel(cfg, envs)) if cfg.her else replay_sampler(cfg, buffer_)
