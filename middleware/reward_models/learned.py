"""What the built-in reward models share: seeded networks, their optimiser, and saved state."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import cached_property
from statistics import fmean
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from engine.config.schema import EngineSettings
from engine.runner.task import task
from engine.seeding import seeded_weights
from policies.execution.optimizers import Adam


class LearnedReward:
    name: ClassVar[str]

    def __init__(self, cfg: Mapping[str, Any], settings: Any) -> None:
        self.settings = settings
        self._seed, self._rng = EngineSettings.of(cfg).seed, task.rng(self.name)

    @cached_property
    def networks(self) -> Any:
        """Built on first use, so never in a process that only collects."""
        with seeded_weights(self._seed, self.name):
            return nn.ModuleDict(self._make_networks())

    def state_dict(self) -> dict[str, Any]:
        parts = {name: part.state_dict() for name, part in self._parts().items()}
        return deepcopy({**parts, "rng": self._rng.bit_generator.state})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, part in self._parts().items():
            part.load_state_dict(state[name])
        self._rng.bit_generator.state = state["rng"]

    def _make_networks(self) -> dict[str, nn.Module]:
        return {}

    def _parts(self) -> dict[str, Any]:
        """All that has a `state_dict`."""
        return {"networks": self.networks, "optimizer": self._optimizer} if self.networks else {}

    @cached_property
    def _optimizer(self) -> Adam:
        trained = [parameter for parameter in self.networks.parameters() if parameter.requires_grad]
        return Adam(trained, torch.tensor(self.settings.learning_rate))

    def _step(self, loss: Tensor) -> float:
        self._optimizer.step(torch.autograd.grad(loss, self._optimizer.parameters))
        return loss.item()

    def _one_pass(self, count: int, loss_of: Callable[[Tensor], Tensor]) -> float:
        """Train on `count` rows in shuffled minibatches, which `loss_of` gets by number. Returns the mean loss."""
        minibatches = torch.from_numpy(self._rng.permutation(count)).split(self.settings.batch_size)
        return fmean([self._step(loss_of(rows)) for rows in minibatches])

    def _draw(self, count: int, size: int | None = None) -> Tensor:
        """The numbers of a minibatch of rows."""
        return torch.from_numpy(self._rng.integers(count, size=size or self.settings.batch_size))
