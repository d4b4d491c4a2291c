"""The stages that several recipes share."""

from engine import Envs, Middleware
from middleware import EpisodeCollector, StepCollector, make_reward_model, normalizer_updater, reward_estimator
from policies import Policy
from treadle import Config


def collector_for(cfg: Config, policy: Policy, envs: Envs) -> Middleware:
    whole_episodes = policy.trains_on == "episodes" or cfg.policy.collect.episodes
    return (EpisodeCollector if whole_episodes else StepCollector)(cfg, policy, envs)


def rewarding(cfg: Config, policy: Policy, envs: Envs) -> list[Middleware]:
    reward_model = make_reward_model(cfg, envs, policy=policy)
    return [] if reward_model is None else [reward_estimator(cfg, reward_model)]


def normalizing(policy: Policy) -> list[Middleware]:
    return [] if policy.normalizer is None else [normalizer_updater(policy)]
