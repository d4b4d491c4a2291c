"""TD7 (Fujimoto 2023): TD3 with learned embeddings, clipped targets, LAP's priorities, and a policy checkpoint.

`policy_assessor` chooses that checkpoint.
"""

from copy import deepcopy
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from engine import Columns, ConfigError
from policies import (
    MLP,
    BuiltPolicy,
    Loss,
    Phase,
    TD3Policy,
    TD7Settings,
    actor_phase,
    critic_phase,
    make_encoder,
    reads_settings,
    weighted_mean,
)

TD7 = BuiltPolicy[TD7Settings]


def unit_scale(features: Tensor) -> Tensor:
    """The paper's AvgL1Norm. Without it an embedding could lower its loss by shrinking."""
    return features / features.abs().mean(1, keepdim=True).clamp(min=1e-8)


class Embedding(nn.Module):
    """`forward` is z(s). `with_action` is z(s, a), which learns to predict z(s')."""

    def __init__(self, policy: TD7) -> None:
        super().__init__()
        settings, size = policy.cfg.model, policy.cfg.model.embedding_size
        self.encoder = make_encoder(policy.input_space, settings, policy.action_space)
        self.of_state = MLP([self.encoder.size, *settings.hidden_sizes, size], settings.activation)
        self.of_action = MLP([size + policy.action_scale.size, *settings.hidden_sizes, size], settings.activation)

    def forward(self, obs: Any) -> Tensor:
        return unit_scale(self.of_state(self.encoder(obs)))

    def with_action(self, embedded: Tensor, action: Tensor) -> Tensor:
        return self.of_action(torch.cat([embedded, action], dim=1))


class Actor(nn.Module):
    """It holds the frozen copy of the embedding that it and the critics read, so a copy of it is a whole policy."""

    def __init__(self, policy: TD7, embedding: Embedding) -> None:
        super().__init__()
        settings, sizes = policy.cfg.model, policy.cfg.model.hidden_sizes
        self.embedding = deepcopy(embedding).requires_grad_(False)
        self.encoder = make_encoder(policy.input_space, settings, policy.action_space)
        self.first = nn.Linear(self.encoder.size, sizes[0])
        self.body = MLP([sizes[0] + settings.embedding_size, *sizes, policy.action_scale.size], "relu")

    def forward(self, obs: Any, embedded: Tensor | None = None) -> Tensor:
        embedded = self.embedding(obs) if embedded is None else embedded
        return self.body(torch.cat([unit_scale(self.first(self.encoder(obs))), embedded], dim=1))


class Critic(nn.Module):
    def __init__(self, policy: TD7) -> None:
        super().__init__()
        settings, sizes = policy.cfg.model, policy.cfg.model.critic_sizes(policy.cfg.model.hidden_sizes)
        self.encoder = make_encoder(policy.input_space, settings, policy.action_space)
        self.first = nn.Linear(self.encoder.size + policy.action_scale.size, sizes[0])
        self.body = MLP([sizes[0] + 2 * settings.embedding_size, *sizes, 1], settings.activation)

    def forward(self, obs: Any, action: Tensor, embeddings: Tensor) -> Tensor:
        own = unit_scale(self.first(torch.cat([self.encoder(obs), action], dim=1)))
        return self.body(torch.cat([own, embeddings], dim=1)).squeeze(1)


class Networks(nn.Module):
    """The `candidate` explores while it is assessed, and the `checkpoint` is evaluated. Both are copies of the actor.

    Until there is one of them, the actor itself stands in.
    """

    lowest: Tensor  # of the critics' targets so far
    highest: Tensor
    candidates: Tensor  # how many there have been
    checkpoints: Tensor

    def __init__(self, policy: TD7) -> None:
        super().__init__()
        self.embedding = Embedding(policy)
        self.actor = Actor(policy, self.embedding)
        self.critics = nn.ModuleList(Critic(policy) for _ in range(policy.cfg.critic_count))
        self.register_buffer("lowest", torch.tensor(1e30))
        self.register_buffer("highest", torch.tensor(-1e30))
        self.is_assessed = policy.cfg.assessment is not None
        if self.is_assessed:
            self.candidate, self.checkpoint = (deepcopy(self.actor).requires_grad_(False) for _ in range(2))
            self.register_buffer("candidates", torch.tensor(0))
            self.register_buffer("checkpoints", torch.tensor(0))

    def forward(self, obs: Any, explore: bool = True) -> Tensor:
        if not self.is_assessed:
            return self.actor(obs)
        copy, count = (self.candidate, self.candidates) if explore else (self.checkpoint, self.checkpoints)
        return torch.where(count > 0, copy(obs), self.actor(obs))

    def values(self, obs: Any, embedded: Tensor, action: Tensor) -> list[Tensor]:
        embeddings = torch.cat([self.actor.embedding.with_action(embedded, action), embedded], dim=1)
        return [critic(obs, action, embeddings) for critic in self.critics]

    def next_candidate(self) -> None:
        self.candidate.load_state_dict(self.actor.state_dict())
        self.candidates.add_(1)

    def keep_candidate(self) -> None:
        self.checkpoint.load_state_dict(self.candidate.state_dict())
        self.checkpoints.add_(1)


@reads_settings(*(f"model.{key}" for key in ("encoder", "hidden_sizes", "critic_hidden_sizes", "activation")))
def make_model(policy: TD7) -> nn.Module:
    return Networks(policy)


def add_targets(policy: TD7) -> None:
    """They move in this order, so the target's embedding is always one period older than the actor's."""
    TD3Policy.hooks.after_init(policy)
    policy.add_target(policy.model.embedding, into=policy.model.actor.embedding)


def add_target_values(policy: TD7, batch: Columns) -> dict[str, Tensor]:
    """A new embedding can make a critic leap, so the next value is held to the range of the earlier targets."""
    model, target, limit = policy.model, policy.target, policy.coefs.target_noise_clip
    embedded = target.actor.embedding(batch.next_obs)
    smoothing = (policy.coefs.target_noise * batch.next_normal).clamp(-limit, limit)
    action = (target.actor(batch.next_obs, embedded).tanh() + smoothing).clamp(-1, 1)
    next_value = reduce(torch.minimum, target.values(batch.next_obs, embedded, action))
    next_value = torch.where(target.lowest <= target.highest, next_value.clamp(target.lowest, target.highest), 0)
    value = batch.reward + batch.discount * next_value
    if model.training:
        model.lowest.copy_(torch.minimum(model.lowest, value.amin()))
        model.highest.copy_(torch.maximum(model.highest, value.amax()))
    return {"target_value": value, "embedded": model.actor.embedding(batch.obs)}


def embedding_loss(policy: TD7, batch: Columns) -> Tensor:
    embedding = policy.model.embedding
    with torch.no_grad():
        wanted = embedding(batch.next_obs)
    predicted = embedding.with_action(embedding(batch.obs), policy.action_scale.to_unit(batch.action))
    return (predicted - wanted).square().mean()


def critic_loss(policy: TD7, batch: Columns) -> Loss:
    """With priorities of at least 1, the Huber loss needs no weights to undo their bias (Fujimoto 2020)."""
    values = torch.stack(policy.model.values(batch.obs, batch.embedded, policy.action_scale.to_unit(batch.action)))
    losses = F.huber_loss(values, batch.target_value.expand_as(values), reduction="none").sum(0)
    priorities = (values - batch.target_value).abs().amax(0).clamp(min=1)
    return Loss(weighted_mean(losses, batch), {"q": values[0].mean()}, priorities)


def actor_loss(policy: TD7, batch: Columns) -> Tensor:
    action = policy.model.actor(batch.obs, batch.embedded).tanh()
    return -torch.stack(policy.model.values(batch.obs, batch.embedded, action)).mean()


def phases(policy: TD7) -> list[Phase]:
    if not isinstance(policy.model, Networks):
        raise ConfigError(
            f"{type(policy).__name__}'s actor and critics read its embeddings, so it cannot take your network. "
            "Give it yours as policy.model.encoder."
        )
    embedding = list(policy.model.embedding.parameters())
    actor = actor_phase(policy, actor_loss, every=policy.cfg.learn.actor_period, exclude=embedding)
    return [Phase("embedding", embedding_loss, embedding), critic_phase(policy, critic_loss), actor]


def act(policy: TD7, step: Columns) -> dict[str, Any]:
    if step.explore:
        return TD3Policy.hooks.action_sampler_fn(policy, step)
    action = policy.action_scale.to_env(policy.model(step.obs, explore=False).tanh())
    return {"action": action, **({"state": step.state} if "state" in step else {})}


def record_candidate(policy: TD7, step: Columns, sampled: Columns) -> dict[str, Tensor]:
    """A collector's weights may lag, so each step says whose it is. The first, random steps are no candidate's."""
    if not step.explore or policy.cfg.assessment is None:
        return {}
    return {"candidate": policy.model.candidates.repeat(len(sampled.action)) * (step.exploration["epsilon"] < 1)}


def q_of_actions(policy: TD7, batch: Columns) -> Tensor:
    model = policy.model
    return model.values(batch.obs, model.actor.embedding(batch.obs), policy.action_scale.to_unit(batch.action))[0]


TD7Policy = TD3Policy.with_updates(
    "TD7Policy",
    settings=TD7Settings,
    stages={"policy_assessor": {"type": "policy_assessor", "before": "update_loop"}},
    make_model=make_model,
    optimizer_fn=phases,
    after_init=add_targets,
    action_sampler_fn=act,
    extra_action_out_fn=record_candidate,
    prepare_batch_fn=add_target_values,
    q_value_fn=q_of_actions,
    compile=True,
)
