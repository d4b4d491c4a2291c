"""One pass of a policy's networks over a few rows, which leaves no trace on the policy."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from engine.data.columns import Columns
from engine.data.transfers import to_host
from engine.notices import log
from engine.seeding import global_generators_put_back
from middleware.monitor.diagnostics.dormant import DormantUnits
from policies.core.built import BuiltPolicy
from policies.core.q_values import outputs_q_values, step_inputs
from policies.networks.bounded import Deterministic, SquashedGaussian
from policies.networks.distributions import ActionDistribution, Categorical, Gaussian
from policies.networks.joint import Joint, factors_of
from policies.networks.outputs import centre_and_radius, has_range

_SATURATED_FROM = 0.99  # of the way from the middle of an action's range to its bound

Figures = Iterator[tuple[str, Tensor]]


def probed(policy: BuiltPolicy, rows: Columns) -> dict[str, np.ndarray]:
    """The figures that have a meaning for this policy. `q` and `value` have a number for each row."""
    figures, units = {}, DormantUnits()
    with _undisturbed(policy):
        try:
            for name, figure in _figures(policy, policy.normalized(policy.on_device(rows)), units):
                figures[name] = figure
        except Exception:  # a network may take other inputs than observations, and a run must not end for that
            log.debug(f"The diagnostics of {type(policy).__name__} stop after {list(figures)}.", exc_info=True)
    if (share := units.share()) is not None:
        figures["dormant_units"] = share
    return dict(to_host(Columns(figures)))


@contextmanager
def _undisturbed(policy: BuiltPolicy) -> Iterator[None]:
    """A user's layer may draw noise or keep running statistics, even in evaluation mode."""
    with policy.acting(), torch.no_grad(), global_generators_put_back():
        was_training, generator = policy.model.training, policy.rng.bit_generator.state
        buffers = [
            (layer, name, buffer, buffer.clone())
            for layer in policy.model.modules()
            for name, buffer in layer._buffers.items()
            if buffer is not None
        ]
        policy.set_training(False)
        try:
            yield
        finally:
            policy.set_training(was_training)
            policy.rng.bit_generator.state = generator
            for layer, name, buffer, before in buffers:
                layer._buffers[name] = buffer.copy_(before)


def _figures(policy: BuiltPolicy, batch: Columns, units: DormantUnits) -> Figures:
    if not outputs_q_values(policy):
        yield from _of_actor(policy, batch, units)
    with units:
        q = policy.hooks.q_value_fn(policy, batch) if policy.hooks.q_value_fn else None
    if q is not None:
        yield "q", q.view(len(batch.action))


def _of_actor(policy: BuiltPolicy, batch: Columns, units: DormantUnits) -> Figures:
    model = policy.model
    with units:
        inputs = step_inputs(policy, batch)
        if hasattr(model, "forward_with_value"):
            outputs, value = model.forward_with_value(inputs)
        else:
            outputs, value = model(inputs), model.value(inputs) if hasattr(model, "value") else None
    if value is not None:
        yield "value", value.view(len(batch.action))
    distribution = policy.distribution(batch.obs, outputs)
    if isinstance(distribution, Categorical | Joint) and all(f.is_choice for f in factors_of(policy.action_space)):
        uniform = policy.distribution(batch.obs, torch.zeros_like(outputs))
        yield "entropy_share", distribution.entropy().sum() / uniform.entropy().sum()
    if isinstance(policy.action_space, spaces.Box):
        yield from continuous_figures(distribution, policy.action_space)
    if "log_prob" in batch and getattr(policy.cfg.learn, "clip_range", None) is not None and not policy.adapts:
        yield (
            "clip_fraction",
            clip_fraction(distribution.log_prob(batch.action), batch.log_prob, policy.coefs.clip_range),
        )


def clip_fraction(log_prob: Tensor, behaviour_log_prob: Tensor, clip_range: Tensor) -> Tensor:
    return (((log_prob - behaviour_log_prob).exp() - 1).abs() > clip_range).float().mean()


def continuous_figures(distribution: ActionDistribution, space: spaces.Box) -> Figures:
    """On the scale where an action's bounds are -1 and 1."""
    if not isinstance(distribution, Gaussian | SquashedGaussian | Deterministic):
        return
    mode = distribution.mode()
    mode, radius, ranged = mode.reshape(len(mode), -1), mode.new_ones(()), has_range(space)
    if isinstance(distribution, Gaussian):  # the others are on that scale already
        centre, radius = mode.new_tensor(np.array(centre_and_radius(space)))
        mode = (mode - centre) / radius
    if ranged.all():
        yield "saturated_actions", (mode.abs() >= _SATURATED_FROM).float().mean()
    with suppress(NotImplementedError):  # a deterministic policy has no deviation of its own
        high, low = (distribution.sample_with_log_prob(torch.full_like(mode, side))[0] for side in (1, -1))
        yield "action_std", ((high - low).reshape(mode.shape) / (2 * radius)).mean()
