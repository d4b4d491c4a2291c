"""A model of the other agents, and a reward for influencing them (Jaques 2019), added to any actor-critic.

`influence_estimator` gives each row the columns `moa` and `influence_reward`, which these hooks read.
"""

from collections.abc import Mapping
from typing import Any, TypeVar, cast

import torch
from gymnasium import spaces
from torch import Tensor

from engine.data.columns import Columns
from engine.errors import ConfigError, WiringError
from policies.core.agent_assignment import seat_of
from policies.core.built import BuiltPolicy
from policies.core.hooks import Loss, across_episodes
from policies.multi_agent.other_agents import OtherAgentsModel
from policies.multi_agent.settings import MOAA3CSettings, MOAIMPALASettings, MOAPPOSettings
from policies.networks.encoders import encoder_and_sizes
from policies.networks.shared_trunk import Trunk
from policies.networks.unroll import unroll
from policies.on_policy.a3c import A3CPolicy
from policies.on_policy.actor_critic import record_behaviour
from policies.on_policy.impala import IMPALAPolicy
from policies.on_policy.ppo import PPOPolicy

S = TypeVar("S", MOAA3CSettings, MOAPPOSettings, MOAIMPALASettings)
MOA = BuiltPolicy[MOAA3CSettings | MOAPPOSettings | MOAIMPALASettings]


def check_agents(policy: MOA) -> None:
    for name, (_, space) in seat_of(policy).spaces.items():
        if not isinstance(space, spaces.Discrete):
            raise ConfigError(f"{type(policy).__name__} needs Discrete actions of every agent, and {name} has {space}.")


def _discrete(space: spaces.Space) -> spaces.Discrete:
    return cast(spaces.Discrete, space)


def moa_inputs(policy: MOA, obs: Any, action: Tensor, others: Tensor) -> Columns:
    return Columns(obs=obs, own=action - int(_discrete(policy.action_space).start), others=others)


def moa_loss(policy: MOA, batch: Columns) -> tuple[Tensor, Tensor]:
    """The mean cross-entropy and accuracy over the others' next actions that were seen."""
    model, labels = policy.model.other_agents, batch.moa.next_actions
    inputs = moa_inputs(policy, batch.obs, batch.action, batch.moa.actions)
    predicted = model(unroll(model, Columns(batch, obs=inputs, next_obs=inputs, state_in=batch.moa.state_in))[0])
    chosen = [each.gather(1, label) for each, label in zip(predicted, labels.clamp(min=0).split(1, 1), strict=True)]
    guessed = torch.stack([each.argmax(1) for each in predicted], 1) == labels
    count = (labels >= 0).sum().clamp(min=1)
    return -(torch.cat(chosen, 1) * (labels >= 0)).sum() / count, guessed.sum() / count


def with_moa(base: type[BuiltPolicy], name: str, settings: type[S]) -> type[BuiltPolicy[S]]:
    hooks = base.hooks

    def add_model(policy: MOA) -> None:
        hooks.before_loss_init(policy)
        others = [int(_discrete(each.action_space).n) for each in seat_of(policy).others.values()]
        layers, sizes = (
            policy.cfg.model,
            (int(_discrete(policy.action_space).n), others, policy.cfg.influence.memory_size),
        )
        trunk = Trunk(*encoder_and_sizes(policy.input_space, layers, policy.action_space), layers)
        policy.model.other_agents = OtherAgentsModel(trunk, *sizes, layers.built_in.init).to(policy.device)

    @across_episodes
    def postprocess(policy: MOA, batch: Columns, other_agent_batches: Mapping[str, Columns]) -> dict[str, Any]:
        if "influence_reward" not in batch:
            raise WiringError(
                f"{name} got rows with no influence. Put influence_estimator(policies) after the collector."
            )
        reward = batch.reward + batch.influence_reward
        return {"reward": reward, **hooks.postprocess_fn(policy, Columns(batch, reward=reward), other_agent_batches)}

    def loss(policy: MOA, batch: Columns) -> Loss:
        own, (error, accuracy) = hooks.loss_fn(policy, batch), moa_loss(policy, batch)
        stats = {**own.stats, "moa_loss": error, "moa_accuracy": accuracy}
        return Loss(own.value + policy.coefs.moa_weight * error, stats)

    return base.with_updates(
        name,
        settings=settings,
        needs_order=True,
        stages={"influence_estimator": {"type": "influence_estimator", "after": "StepCollector"}},
        before_init=check_agents,
        before_loss_init=add_model,
        extra_action_out_fn=record_behaviour,
        postprocess_fn=postprocess,
        loss_fn=loss,
        compile=True,
    )


MOAA3CPolicy = with_moa(A3CPolicy, "MOAA3CPolicy", MOAA3CSettings)
MOAPPOPolicy = with_moa(PPOPolicy, "MOAPPOPolicy", MOAPPOSettings)
MOAIMPALAPolicy = with_moa(IMPALAPolicy, "MOAIMPALAPolicy", MOAIMPALASettings)
