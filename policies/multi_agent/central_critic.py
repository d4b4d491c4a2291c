"""Actors that see their own observation, and a critic that sees everyone (after Lowe 2017 and Foerster 2018)."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from engine.data.batch import as_array
from engine.data.columns import Columns
from engine.data.returns import gae, trace_continues
from engine.envs.multi_agent import AgentSpaces
from engine.errors import ConfigError
from policies.core.agent_assignment import seat_of
from policies.core.built import BuiltPolicy
from policies.core.defaults import policy_network
from policies.core.hooks import Loss, across_episodes, reads_settings
from policies.losses.explained_variance import explained_variance
from policies.losses.policy_gradient import squared_error
from policies.multi_agent.central_networks import CentralCritic
from policies.multi_agent.settings import CA2CSettings, MAPPOSettings
from policies.on_policy.a2c import A2CPolicy, a2c_loss
from policies.on_policy.actor_critic import (
    ACTOR_CRITIC_KEYS,
    actor_critic_model,
    behaviour_log_prob,
    check_model,
    with_initial_std,
)
from policies.on_policy.ppo import PPOPolicy, ppo_loss
from policies.on_policy.prediction import Prediction, head_inputs
from policies.on_policy.values import values_along


def check_agents(policy: BuiltPolicy[CA2CSettings | MAPPOSettings]) -> None:
    seat = seat_of(policy)
    for name, other in seat.others.items() if policy.cfg.normalize.observations else ():
        if other.observation_space != policy.observation_space:
            raise ConfigError(
                f"policy.normalize.observations: {seat.name}'s critic also sees {name}, whose observations "
                "are of another space, so its statistics do not fit them. Unset it."
            )


@reads_settings(*ACTOR_CRITIC_KEYS)
def actor_model(policy: BuiltPolicy[CA2CSettings | MAPPOSettings]) -> nn.Module:
    if policy.cfg.model.memory == "none":
        return with_initial_std(policy, policy_network(policy))
    return actor_critic_model(policy)


def add_critic(policy: BuiltPolicy[CA2CSettings | MAPPOSettings]) -> None:
    if policy.recurrent:
        check_model(policy)
    others = list(seat_of(policy).others.values())
    if policy.cfg.normalize.observations:  # then all have one space
        others = [AgentSpaces(policy.input_space, each.action_space) for each in others]
    critic = CentralCritic(AgentSpaces(policy.input_space, policy.action_space), others, policy.cfg.model)
    policy.model.central_critic = critic.to(policy.device)


@across_episodes
def add_advantages(
    policy: BuiltPolicy[CA2CSettings | MAPPOSettings], batch: Columns, other_agent_batches: Mapping[str, Columns]
) -> dict[str, Any]:
    now, then = Columns(), Columns()
    for index, name in enumerate(seat_of(policy).others):
        other = policy.normalized(other_agent_batches[name])
        # At a time limit, the value is that of going on, and so with those whom the same limit stopped.
        stays = other.valid & ~other.terminated & (~other.truncated | batch.truncated)
        now[str(index)] = Columns(obs=other.obs, action=other.action, present=other.valid)
        then[str(index)] = Columns(obs=other.next_obs, action=other.action, present=stays)
    critic, continues = policy.model.central_critic, trace_continues(batch)
    states = Columns(obs=batch.obs, others=now), Columns(obs=batch.next_obs, others=then)
    value, next_value = values_along(lambda state: critic.value(**state), *states, continues)
    target = gae(batch.reward, batch.discount, continues, value, next_value, policy.cfg.gae_lambda)[1]
    baseline = as_array(critic(batch.obs, now)[1])
    columns = {"others": now, "value": baseline, "value_target": target, "advantage": target - baseline}
    if "behaviour" in batch:
        columns["log_prob"] = behaviour_log_prob(policy, batch)
    return columns


def central_loss(
    actor_critic_loss: Callable[..., Loss], policy: BuiltPolicy[CA2CSettings | MAPPOSettings], batch: Columns
) -> Loss:
    """An algorithm's own loss, with the baseline as its value, plus the error of the value that bootstraps."""
    features = head_inputs(policy, batch, policy.model)[0]
    value, baseline = policy.model.central_critic(batch.obs, batch.others)
    distribution = policy.distribution(batch.obs, policy.model(features))
    loss = actor_critic_loss(policy, batch, Prediction(distribution, baseline, _no_next_value, features))
    state_loss = squared_error(value, batch.value_target).mean()
    explained = explained_variance(baseline.detach(), batch.value_target)
    stats = {**loss.stats, "state_value_loss": state_loss, "explained_variance": explained}
    return Loss(loss.value + policy.coefs.value_weight * state_loss, stats)


def _no_next_value() -> Tensor:
    raise TypeError("A centralised critic's next values need the other agents' rows, so only postprocessing has them.")


_CENTRAL: dict[str, Any] = {
    "before_init": check_agents,
    "make_model": actor_model,
    "before_loss_init": add_critic,
    "postprocess_fn": add_advantages,
    "compile": True,
}
CA2CPolicy = A2CPolicy.with_updates(
    "CA2CPolicy", settings=CA2CSettings, loss_fn=partial(central_loss, a2c_loss), **_CENTRAL
)
MAPPOPolicy = PPOPolicy.with_updates(
    "MAPPOPolicy", settings=MAPPOSettings, loss_fn=partial(central_loss, ppo_loss), **_CENTRAL
)
