"""Collect, then train on what was just collected: PG, PPO, A2C, IMPALA and APPO."""

from engine import Envs, Middleware
from middleware import ContextExchanger, ModelExchanger, batch_accumulator, postprocessor, trainer
from policies import Policy
from treadle import Config
from treadle.recipes.common import collector_for, normalizing, rewarding


def on_policy(cfg: Config, policy: Policy, envs: Envs) -> list[Middleware]:
    may_wait = policy.tolerates_lag and cfg.policy.learn.get("batch_size")  # rows that wait grow stale
    return [
        ModelExchanger(policy),
        collector_for(cfg, policy, envs),
        ContextExchanger(),
        *rewarding(cfg, policy, envs),
        *normalizing(policy),
        postprocessor(cfg, policy),
        *([batch_accumulator(cfg)] if may_wait else []),
        trainer(cfg, policy),
    ]
