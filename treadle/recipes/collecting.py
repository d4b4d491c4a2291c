"""The collector that a policy and its config ask for."""

from typing import Any

from middleware import EpisodeCollector, StepCollector
from policies import Policy


def collector_for(cfg: Any, policy: Policy, envs: Any) -> Any:
    whole_episodes = policy.trains_on == "episodes" or cfg.policy.collect.episodes
    return (EpisodeCollector if whole_episodes else StepCollector)(cfg, policy, envs)
