"""Collect into replay, and train on draws from it: DQN, SAC, TD3 and their kin."""

from engine import Envs, Middleware, ReplayBuffer
from middleware import (
    ContextExchanger,
    ModelExchanger,
    data_pusher,
    nstep_reward_enhancer,
    replay_sampler,
    trainer,
    update_loop,
)
from policies import Policy
from treadle import Config
from treadle.recipes.common import collector_for, normalizing, rewarding


def off_policy(cfg: Config, policy: Policy, envs: Envs, buffer_: ReplayBuffer) -> list[Middleware]:
    return [
        ModelExchanger(policy),
        collector_for(cfg, policy, envs),
        ContextExchanger(),
        *normalizing(policy),
        data_pusher(cfg, buffer_),
        update_loop(
            cfg,
            replay_sampler(cfg, buffer_),
            *rewarding(cfg, policy, envs),
            *([nstep_reward_enhancer(cfg)] if cfg.policy.nstep > 1 else []),
            trainer(cfg, policy),
        ),
    ]
