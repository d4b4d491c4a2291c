"""Optimisers that are handed their gradients, and read the learning rate from a tensor."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from engine.compiler.foreach import foreach
from engine.devices import widest_float


class Adam:
    """Adam (Kingma 2015) with all its state in tensors. `torch.optim.Adam` cannot be traced on a CPU."""

    BETAS = (0.9, 0.999)

    def __init__(self, parameters: Sequence[Tensor], learning_rate: Tensor, epsilon: float = 1e-8) -> None:
        self.parameters, self.learning_rate, self._epsilon = list(parameters), learning_rate, epsilon
        self._means = [torch.zeros_like(parameter) for parameter in self.parameters]
        self._squares = [torch.zeros_like(parameter) for parameter in self.parameters]
        # Each beta to the power of the step count.
        device = learning_rate.device
        self._decays = [torch.ones((), dtype=widest_float(device), device=device) for _ in self.BETAS]

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor | None]) -> None:
        rows = zip(self.parameters, gradients, self._means, self._squares, strict=True)
        parameters, grads, means, squares = map(list, zip(*(row for row in rows if row[1] is not None), strict=True))
        beta1, beta2 = self.BETAS
        root_bias = (1 - self._decays[1].mul_(beta2)).sqrt()
        step_size = (self.learning_rate * root_bias / (1 - self._decays[0].mul_(beta1))).float()
        foreach("lerp_", means, grads, 1 - beta1)
        foreach("mul_", squares, beta2)
        foreach("addcmul_", squares, grads, grads, 1 - beta2)
        scales = foreach("sqrt", squares)
        foreach("add_", scales, (self._epsilon * root_bias).float(), alpha=1)
        changes = foreach("div", means, scales)
        foreach("mul_", changes, step_size)
        foreach("sub_", parameters, changes)

    def state_dict(self) -> dict[str, Any]:
        return deepcopy(self._state())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, tensors in self._state().items():
            for own, saved in zip(tensors, state[name], strict=True):
                own.copy_(saved.to(own.dtype))  # in place: a compiled update holds these very tensors

    def tensors(self) -> list[Tensor]:
        """The live state."""
        return [tensor for tensors in self._state().values() for tensor in tensors]

    def _state(self) -> dict[str, list[Tensor]]:
        return {"means": self._means, "squares": self._squares, "decays": self._decays}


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
