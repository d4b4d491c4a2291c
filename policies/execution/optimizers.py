"""Optimisers that are handed their gradients, and read the learning rate from a tensor."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any, ClassVar

import torch
from torch import Tensor

from engine.compiler.foreach import foreach
from engine.devices import widest_float
from engine.errors import ConfigError
from policies.execution.settings import OptimizerSettings


def gradients_of(loss: Tensor, parameters: Sequence[Tensor], zeros_if_unused: bool = False) -> list[Tensor | None]:
    """One for each parameter, as `step` takes them. A frozen one has None."""
    thawed = [parameter for parameter in parameters if parameter.requires_grad]
    found = iter(torch.autograd.grad(loss, thawed, allow_unused=True, materialize_grads=zeros_if_unused))
    return [next(found) if parameter.requires_grad else None for parameter in parameters]


class Optimizer(ABC):
    """One of `torch.optim`'s rules, with all its state in tensors, since torch's own cannot be traced on a CPU.

    Weight decay spares a parameter with no axes, which is a tuned coefficient such as a temperature.
    """

    name: ClassVar[str]

    def __init__(self, parameters: Sequence[Tensor], learning_rate: Tensor, weight_decay: float) -> None:
        self.parameters, self.learning_rate, self._weight_decay = list(parameters), learning_rate, weight_decay
        self._moments: dict[str, list[Tensor]] = {}  # each has a tensor for each parameter
        self._scalars: dict[str, list[Tensor]] = {}

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor | None]) -> None:
        rows = zip(self.parameters, gradients, *self._moments.values(), strict=True)
        parameters, grads, *moments = map(list, zip(*(row for row in rows if row[1] is not None), strict=True))
        if self._weight_decay:
            grads = self._decay(parameters, grads)
        foreach("sub_", parameters, self._changes(grads, *moments))

    def state_dict(self) -> dict[str, Any]:
        return deepcopy({**self._moments, **self._scalars, **({} if self.name == "adam" else {"type": self.name})})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if (then := state.get("type", "adam")) != self.name:
            raise ConfigError(
                f"policy.learn.optimizer.type cannot change once a run has begun: it was '{then}', and is now "
                f"'{self.name}'. Put it back, or start a new run."
            )
        for name, tensors in (self._moments | self._scalars).items():
            for own, saved in zip(tensors, state[name], strict=True):
                own.copy_(saved.to(own.dtype))  # in place: a compiled update holds these very tensors

    def tensors(self) -> list[Tensor]:
        """The live state."""
        return [tensor for tensors in (self._moments | self._scalars).values() for tensor in tensors]

    @abstractmethod
    def _changes(self, grads: list[Tensor], *moments: list[Tensor]) -> list[Tensor]:
        """Advance the state, and give what to subtract from each parameter."""

    def _decay(self, parameters: list[Tensor], grads: list[Tensor]) -> list[Tensor]:
        """The gradients to go on with: those of an L2 penalty are added."""
        if not (weights := [each for each in parameters if each.ndim]):
            return grads
        sums = iter(foreach("add", [each for each in grads if each.ndim], weights, alpha=self._weight_decay))
        return [next(sums) if each.ndim else each for each in grads]

    def _add_moments(self, *names: str) -> None:
        self._moments |= {name: [torch.zeros_like(parameter) for parameter in self.parameters] for name in names}

    def _scalar(self, value: float) -> Tensor:
        device = self.learning_rate.device
        return torch.full((), value, dtype=widest_float(device), device=device)


class Adam(Optimizer):
    """Kingma 2015."""

    name = "adam"

    def __init__(
        self,
        parameters: Sequence[Tensor],
        learning_rate: Tensor,
        eps: float = 1e-8,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(parameters, learning_rate, weight_decay)
        self._eps, self._betas = eps, betas
        self._add_moments("means", "squares")
        self._scalars["decays"] = [self._scalar(1) for _ in betas]  # each beta to the power of the step count

    def _changes(self, grads: list[Tensor], *moments: list[Tensor]) -> list[Tensor]:
        (means, squares), (beta1, beta2), decays = moments, self._betas, self._scalars["decays"]
        root_bias = (1 - decays[1].mul_(beta2)).sqrt()
        bias = 1 - decays[0].mul_(beta1)
        foreach("lerp_", means, grads, 1 - beta1)
        scales = _root_mean_squares(squares, grads, beta2)
        step_size = (self.learning_rate * self._adapt(scales, root_bias) / bias).float()
        changes = foreach("div", means, scales)
        foreach("mul_", changes, step_size)
        return changes

    def _adapt(self, scales: list[Tensor], root_bias: Tensor) -> Tensor:
        """Make the `scales` fit to divide by, in place, and give the learning rate's factor."""
        foreach("add_", scales, (self._eps * root_bias).float(), alpha=1)
        return root_bias


class AdamW(Adam):
    """Adam whose decay shrinks the weights directly, and so stays out of the moments (Loshchilov 2019)."""

    name = "adamw"

    def _decay(self, parameters: list[Tensor], grads: list[Tensor]) -> list[Tensor]:
        if weights := [each for each in parameters if each.ndim]:
            foreach("mul_", weights, 1 - self.learning_rate * self._weight_decay)
        return grads


class RAdam(Adam):
    """Adam that takes plain steps with momentum until its second moments are reliable (Liu 2020)."""

    name = "radam"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._scalars["steps"] = [self._scalar(0)]

    def _adapt(self, scales: list[Tensor], root_bias: Tensor) -> Tensor:
        steps, decay = self._scalars["steps"][0].add_(1), self._scalars["decays"][1]
        limit = 2 / (1 - self._betas[1]) - 1
        length = limit - 2 * steps * decay / (1 - decay)
        is_reliable = length > 5  # a tensor, so that compiled code need not branch
        rectifier = ((length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length)).sqrt()
        foreach("mul_", scales, is_reliable.float())
        foreach("add_", scales, torch.where(is_reliable, self._eps, 1.0).float(), alpha=1)
        return torch.where(is_reliable, rectifier * root_bias, 1)


class SGD(Optimizer):
    name = "sgd"

    def __init__(
        self, parameters: Sequence[Tensor], learning_rate: Tensor, momentum: float = 0.0, weight_decay: float = 0.0
    ) -> None:
        super().__init__(parameters, learning_rate, weight_decay)
        self._momentum = momentum
        self._add_moments("velocities")  # even with no momentum, which a resumed run may turn on

    def _changes(self, grads: list[Tensor], *moments: list[Tensor]) -> list[Tensor]:
        if self._momentum:
            foreach("mul_", moments[0], self._momentum)
            foreach("add_", moments[0], grads)
        return foreach("mul", moments[0] if self._momentum else grads, self.learning_rate)


class RMSprop(SGD):
    """SGD on gradients that are divided by their running root mean square (Tieleman 2012)."""

    name = "rmsprop"

    def __init__(
        self,
        parameters: Sequence[Tensor],
        learning_rate: Tensor,
        eps: float = 1e-8,
        alpha: float = 0.99,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(parameters, learning_rate, momentum, weight_decay)
        self._eps, self._alpha = eps, alpha
        self._add_moments("squares")

    def _changes(self, grads: list[Tensor], *moments: list[Tensor]) -> list[Tensor]:
        velocities, squares = moments
        scales = _root_mean_squares(squares, grads, self._alpha)
        foreach("add_", scales, self._eps)
        return super()._changes(foreach("div", grads, scales), velocities)


def _root_mean_squares(squares: list[Tensor], grads: list[Tensor], kept: float) -> list[Tensor]:
    """Move the running `squares` towards those of the gradients, and give their roots."""
    foreach("mul_", squares, kept)
    foreach("addcmul_", squares, grads, grads, 1 - kept)
    return foreach("sqrt", squares)


_KINDS: dict[str, Callable[..., Optimizer]] = {kind.name: kind for kind in (Adam, AdamW, RAdam, RMSprop, SGD)}
_ADAMW_DECAY = 0.01  # torch's default


def make_optimizer(
    parameters: Sequence[Tensor], learning_rate: Tensor, settings: OptimizerSettings, adam_epsilon: float = 1e-8
) -> Optimizer:
    usual = {"eps": adam_epsilon} if settings.is_an_adam else {}
    if settings.type == "adamw":
        usual["weight_decay"] = _ADAMW_DECAY
    given = settings.model_dump(exclude={"type"}, exclude_none=True)
    return _KINDS[settings.type](parameters, learning_rate, **(usual | given))


class TorchOptimizer:
    """Any `torch.optim` optimiser behind the same interface. It runs eagerly."""

    def __init__(self, parameters: Sequence[Tensor], learning_rate: Tensor, make: Callable[..., Any]) -> None:
        self.parameters, self.learning_rate = list(parameters), learning_rate
        self._optimizer = make(self.parameters, lr=learning_rate.item())

    def step(self, gradients: Sequence[Tensor | None]) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = self.learning_rate.item()
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            parameter.grad = gradient
        self._optimizer.step()
        self._optimizer.zero_grad()

    def state_dict(self) -> dict[str, Any]:
        return deepcopy(self._optimizer.state_dict())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._optimizer.load_state_dict(deepcopy(state))
