"""A team's Q-value as the sum of its agents' (VDN, Sunehag 2018), or as a monotonic mix of them (QMIX, Rashid 2018).

Either way, the team's best action is each agent's own best, so the agents act alone. A batch has a row for each step
of a team, from `team_joiner`: its observations and actions are [B, agents, ...].
"""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from engine import Columns, ConfigError, WiringError, map_columns
from policies import (
    MLP,
    BuiltPolicy,
    EpsilonGreedy,
    Loss,
    QMIXSettings,
    SimpleQPolicy,
    VDNSettings,
    bellman_loss,
    make_encoder,
)

Team = BuiltPolicy[VDNSettings]
Observations = Tensor | Columns


def each_agents(obs: Observations) -> Observations:
    """[B, agents, ...] to [B * agents, ...]."""
    return map_columns(lambda part: part.flatten(0, 1), obs)


class Sum(nn.Module):
    def forward(self, values: Tensor, obs: Observations, present: Tensor) -> Tensor:
        return values.sum(1)


class MonotonicMixer(nn.Module):
    """Two layers whose weights are functions of the state, and never negative. The state is all that the team sees."""

    def __init__(self, encoder: nn.Module, state_size: int, agents: int, size: int, hypernetwork_size: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.hidden_weights = MLP([state_size, hypernetwork_size, agents * size])
        self.hidden_bias = nn.Linear(state_size, size)
        self.output_weights = MLP([state_size, hypernetwork_size, size])
        self.state_value = MLP([state_size, size, 1])

    def forward(self, values: Tensor, obs: Observations, present: Tensor) -> Tensor:
        state = (self.encoder(each_agents(obs)).view(*present.shape, -1) * present.unsqueeze(2)).flatten(1)
        weights = self.hidden_weights(state).abs().view(*present.shape, -1)
        hidden = F.elu((values.unsqueeze(2) * weights).sum(1) + self.hidden_bias(state))
        return (hidden * self.output_weights(state).abs()).sum(1) + self.state_value(state).squeeze(1)


def team_size(policy: Team) -> int:
    name, seat = type(policy).__name__, policy.seat
    if seat is None or len(seat.agents) < 2:
        raise ConfigError(
            f"{name} trains a team of two or more agents that share one policy, and so have the same spaces. "
            "Name them in agents.mapping, or use dqn for an agent that is alone."
        )
    if seat.turn_based:
        raise ConfigError(f"{name} needs agents that act at once, and these take turns. Use a parallel_env, or dqn.")
    return len(seat.agents)


def attach(policy: Team, mixer: nn.Module) -> None:
    """As part of the model, it is trained, saved and copied to the target network."""
    if isinstance(policy.model, nn.Sequential):
        raise ConfigError("policy.model.type: an nn.Sequential would run the mixer as a layer. Wrap it in a module.")
    policy.model.mixer = mixer.to(policy.device)


def add_monotonic_mixer(policy: BuiltPolicy[QMIXSettings]) -> None:
    encoder = make_encoder(policy.input_space, policy.cfg.model, policy.action_space)
    agents, mixer = team_size(policy), policy.cfg.mixer
    attach(policy, MonotonicMixer(encoder, agents * encoder.size, agents, mixer.size, mixer.hypernetwork_size))


def q_values(policy: Team, network: nn.Module, obs: Observations) -> EpsilonGreedy:
    rows = each_agents(obs)
    return cast(EpsilonGreedy, policy.distribution(rows, network(rows)))


def team_value(mixer: nn.Module, values: Tensor, obs: Observations, present: Tensor) -> Tensor:
    return mixer(values.view(present.shape) * present, obs, present)


def team_q(policy: Team, batch: Columns) -> Tensor:
    taken = q_values(policy, policy.model, batch.obs).value(batch.action.flatten())
    return team_value(policy.model.mixer, taken, batch.obs, batch.present)


def team_loss(policy: Team, batch: Columns) -> Loss:
    if "present" not in batch:
        raise WiringError(f"{type(policy).__name__} trains on a team's steps. Put team_joiner before data_pusher.")
    with torch.no_grad():
        target = q_values(policy, policy.target, batch.next_obs)
        best = (q_values(policy, policy.model, batch.next_obs) if policy.cfg.double else target).mode()
        next_value = team_value(policy.target.mixer, target.value(best), batch.next_obs, batch.next_present)
    return bellman_loss(batch, [team_q(policy, batch)], next_value)


VDNPolicy = SimpleQPolicy.with_updates(
    "VDNPolicy",
    settings=VDNSettings,
    stages={"team_joiner": {"type": "team_joiner", "before": "data_pusher"}},
    before_init=team_size,
    before_loss_init=lambda policy: attach(policy, Sum()),
    loss_fn=team_loss,
    q_value_fn=team_q,
    compile=True,
)
QMIXPolicy = VDNPolicy.with_updates("QMIXPolicy", settings=QMIXSettings, before_loss_init=add_monotonic_mixer)
