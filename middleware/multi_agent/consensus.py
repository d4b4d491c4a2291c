"""Consensus with gradient tracking (Nedić 2017): each policy descends the mean loss, and hears only its neighbours."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from engine.errors import ConfigError, did_you_mean
from engine.notices import log
from engine.runner.context import Context
from engine.runner.declaration import Middleware
from engine.runner.roles import Role
from engine.runner.stage import stage
from engine.runner.wiring import Wiring
from policies.core.group import PolicyGroup


def mixing_matrix(graph: Any, names: Sequence[str]) -> Tensor:
    """Metropolis weights, 1 / (1 + the larger degree) on each edge. Rows and columns sum to 1 on any graph."""
    ring = zip(names, [*names[1:], names[0]], strict=True)
    joined = torch.zeros(len(names), len(names))
    for edge in ring if graph == "ring" else combinations(names, 2) if graph == "complete" else graph:
        for end in edge:
            if end not in names:
                hint = did_you_mean(end, names)
                raise ConfigError(f"policy.graph: no policy is named '{end}'.{hint} There is: {', '.join(names)}.")
        first, second = map(names.index, edge)
        joined[first, second] = joined[second, first] = first != second
    degree = joined.sum(1)
    weights = joined / (1 + torch.maximum(degree, degree.unsqueeze(1)))
    return weights + torch.diag(1 - weights.sum(1))


def networked(policies: PolicyGroup) -> dict[str, Any]:
    return {name: policy for name, policy in policies.items() if hasattr(policy.cfg, "graph")}


class _ConsensusMixer:
    def __init__(self, policies: PolicyGroup) -> None:
        self._policies = networked(policies)
        self._parameters = [policy.optimizers["model"].parameters for policy in self._policies.values()]
        self._check_alike()
        first = next(iter(self._policies.values()))
        mixing = mixing_matrix(first.cfg.graph, list(self._policies))
        self._mixing = mixing.to(first.device)
        # One row for each policy. From zeros, the first round makes each tracker that policy's own gradient.
        self._trackers, self._gradients = torch.zeros_like(self._weights()), torch.zeros_like(self._weights())
        reached = torch.linalg.matrix_power((mixing > 0).double(), len(self._policies))[0] > 0
        if apart := [name for name, joined in zip(self._policies, reached, strict=True) if not joined]:
            log.warning(f"policy.graph has no path from {first.seat.name} to {apart[0]}, so they cannot agree.")

    @torch.no_grad()
    def __call__(self, ctx: Context) -> None:
        fresh = [(ctx.gradients or {}).get(name) for name in self._policies]
        if not any(fresh):
            return
        # One with no episode this round stands by its last gradient, so the trackers' mean stays the gradients'.
        gradients = self._gradients.clone()
        for index, updates in enumerate(fresh):
            if updates:
                each = [_flat(update["gradients"]["model"], self._parameters[index]) for update in updates]
                gradients[index] = torch.stack(each).mean(0)
                ctx.train_iter += 1
        for policy in self._policies.values():
            policy.advance(ctx.env_step)
        rates = torch.stack([policy.coefs.learning_rate for policy in self._policies.values()]).unsqueeze(1)
        self._trackers = self._mixing @ self._trackers + gradients - self._gradients
        self._gradients, weights = gradients, self._mixing @ self._weights() - rates * self._trackers
        for parameters, row in zip(self._parameters, weights, strict=True):
            for parameter, part in zip(parameters, row.split([each.numel() for each in parameters]), strict=True):
                parameter.copy_(part.view_as(parameter))
        ctx.log("train/disagreement", (weights - weights.mean(0)).norm(dim=1).mean().item())

    def state_dict(self) -> dict[str, Any]:
        return {"trackers": self._trackers.cpu(), "gradients": self._gradients.cpu()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        device = self._mixing.device
        self._trackers, self._gradients = (state[name].to(device, copy=True) for name in ("trackers", "gradients"))

    def _weights(self) -> Tensor:
        return torch.stack([parameters_to_vector(each).detach() for each in self._parameters])

    def _check_alike(self) -> None:
        if len(self._policies) < 2:
            raise ConfigError("networked-pg needs two or more policies to join. Set agents.mapping=separate.")
        described = {
            name: {
                "observation space": policy.observation_space,
                "action space": policy.action_space,
                "policy.model": policy.cfg.model,
                "policy.graph": policy.cfg.graph,
            }
            for name, policy in self._policies.items()
        }
        (first, usual), *rest = described.items()
        for name, own in rest:
            if key := next((key for key in usual if own[key] != usual[key]), None):
                raise ConfigError(f"networked-pg averages weights, so {first} and {name} need the same {key}.")


def _flat(gradients: Sequence[Tensor | None], parameters: Sequence[Tensor]) -> Tensor:
    pairs = zip(gradients, parameters, strict=True)
    return torch.cat([(torch.zeros_like(like) if each is None else each.to(like)).flatten() for each, like in pairs])


def _wire(wiring: Wiring, arguments: Mapping[str, Any]) -> None:
    fix = "Put for_policy(policies, name, episode_joiner(), gradient_worker(policy)) before it, for each policy."
    wiring.read("gradients", fix)
    for name in networked(arguments["policies"]):
        own = wiring.part(name).fields.get("gradients")
        if own is None:
            wiring.refuse(f"gets no gradients from {name}", fix)
        own.readers.add(Role.LEARNER)
    if wiring.run.learners > 1:
        wiring.refuse("computes nothing that several learners could share", "Set run.learners=1.")


@stage(roles=[Role.LEARNER], wire=_wire)
def consensus_mixer(policies: PolicyGroup) -> Middleware:
    """One round for the group's `NetworkedPGPolicy`s, from `ctx.gradients` and over `policy.graph`.

    With the graph's weights W: y ← W y + g(new) - g(old), and then θ ← W θ - learning_rate · y.
    """
    return _ConsensusMixer(policies)
