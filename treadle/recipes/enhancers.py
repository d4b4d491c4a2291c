"""Stages that need more than Treadle supplies, in the form that a config can name."""

from engine import Envs, Middleware, ReplayBuffer, load_dataset, task
from middleware import HerRewardModel, her_data_enhancer, self_imitation_trainer
from policies import Policy
from treadle import Config


def her(cfg: Config, buffer_: ReplayBuffer, envs: Envs) -> Middleware:
    return her_data_enhancer(cfg, buffer_, HerRewardModel(cfg, envs))


def sil(cfg: Config, policy: Policy, envs: Envs) -> Middleware:
    preloads = cfg.get("sil") and cfg.sil.preload and task.has_role(task.role.LEARNER)
    return self_imitation_trainer(cfg, policy, load_dataset(cfg.data, envs) if preloads else None)
