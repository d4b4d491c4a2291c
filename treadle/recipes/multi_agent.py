"""One collector for all agents, and for each policy the stages that its algorithm has with a single agent."""

from typing import Any

from engine import task
from middleware import (
    ContextExchanger,
    ModelExchanger,
    StepCollector,
    consensus_mixer,
    episode_joiner,
    epsilon_ladder,
    for_policy,
    gradient_applier,
    influence_estimator,
    normalizer_updater,
)
from policies import A3CPolicy, NetworkedPGPolicy, PolicyGroup
from policies.core.agent_assignment import models_others
from treadle.recipes.gradients import gradient_stages
from treadle.recipes.off_policy import off_policy_stages
from treadle.recipes.on_policy import on_policy_stages


def use_multi_agent(cfg: Any, policies: PolicyGroup, envs: Any) -> None:
    task.use(ModelExchanger(policies))
    if steepness := cfg.policy.get("epsilon_ladder"):
        task.use(epsilon_ladder(policies, steepness))
    task.use(StepCollector(cfg, policies, envs))
    if any(map(models_others, policies.values())):
        task.use(influence_estimator(policies))
    for name, policy in policies.items():
        if isinstance(policy, (A3CPolicy, NetworkedPGPolicy)):
            stages = [*_joining(policy), *gradient_stages(policies.config_of(name), policy, policy)]
            task.use(for_policy(policies, name, *stages))
    task.use(ContextExchanger())
    for name, policy in policies.items():
        if not isinstance(policy, NetworkedPGPolicy):
            task.use(for_policy(policies, name, *_learner_stages(policies.config_of(name), policy)))
    if any(isinstance(policy, NetworkedPGPolicy) for policy in policies.values()):
        task.use(consensus_mixer(policies))


def _learner_stages(cfg: Any, policy: Any) -> list[Any]:
    """The policy stands in for the environments, of which these stages want only the spaces."""
    if isinstance(policy, A3CPolicy):
        return [*([normalizer_updater(policy)] if policy.normalizer else []), gradient_applier(policy)]
    if policy.trains_on == "replay":
        return off_policy_stages(cfg, policy, policy)
    return [*_joining(policy), *on_policy_stages(cfg, policy, policy)]


def _joining(policy: Any) -> list[Any]:
    return [episode_joiner()] if policy.trains_on == "episodes" else []
