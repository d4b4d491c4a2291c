"""What the built-in reward models share: seeded networks, their optimiser and device, and saved state."""

from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from functools import cached_property
from statistics import fmean
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from engine.config.schema import EngineSettings
from engine.data.batch import Batch, to_tensors
from engine.data.columns import Columns
from engine.data.transfers import device_of, to_device
from engine.devices import choose_device, widest_float
from engine.runner.task import task
from engine.seeding import seeded_weights
from policies.execution.optimizers import Adam


class LearnedReward:
    """It takes batches from anywhere, so that a model of the user's can call it with the host's."""

    name: ClassVar[str]
    needs_float64: ClassVar[bool] = False  # and so the host, if the device has none

    def __init__(self, cfg: Mapping[str, Any], settings: Any) -> None:
        self.settings = settings
        self._seed, self._rng = EngineSettings.of(cfg).seed, task.rng(self.name)
        device = choose_device(task.settings.run.device)
        self._suits_device = not self.needs_float64 or widest_float(device) is torch.float64
        self._device = device if self.works_on_device else torch.device("cpu")

    @property
    def works_on_device(self) -> bool:
        """A user's subclass has to say so itself, as any model of theirs does."""
        return self._suits_device and type(self).__module__.startswith("middleware.reward_models.")

    @cached_property
    def networks(self) -> Any:
        """Built on first use, so never in a process that only collects."""
        with seeded_weights(self._seed, self.name):
            return nn.ModuleDict(self._make_networks()).to(self._device)

    @torch.no_grad()
    def estimate(self, batch: Batch) -> Tensor:
        rows = to_tensors(batch)
        if device_of(rows) is not None:
            return self._estimate(self._here(rows))
        return self._estimate(rows) if self._device.type == "cpu" else self._estimate(self._here(rows)).cpu()

    def state_dict(self) -> dict[str, Any]:
        parts = {name: part.state_dict() for name, part in self._parts().items()}
        return deepcopy({**parts, "rng": self._rng.bit_generator.state})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, part in self._parts().items():
            part.load_state_dict(state[name])
        self._rng.bit_generator.state = state["rng"]

    def _estimate(self, rows: Columns) -> Tensor:
        raise NotImplementedError

    def _here(self, batch: Any) -> Any:
        return to_device(batch, self._device)

    def _make_networks(self) -> dict[str, nn.Module]:
        return {}

    def _parts(self) -> dict[str, Any]:
        """All that has a `state_dict`."""
        return {"networks": self.networks, "optimizer": self._optimizer} if self.networks else {}

    @cached_property
    def _optimizer(self) -> Adam:
        trained = [parameter for parameter in self.networks.parameters() if parameter.requires_grad]
        return Adam(trained, torch.tensor(self.settings.learning_rate, device=self._device))

    def _step(self, loss: Tensor) -> Tensor:
        """Returns the loss unread, since to read it is to wait for the device."""
        self._optimizer.step(torch.autograd.grad(loss, self._optimizer.parameters))
        return loss.detach()

    def _one_pass(self, count: int, loss_of: Callable[[Tensor], Tensor]) -> float:
        """Train on `count` rows in shuffled minibatches, which `loss_of` gets by number. Returns the mean loss."""
        minibatches = self._here(self._rng.permutation(count)).split(self.settings.batch_size)
        return self._train(map(loss_of, minibatches))

    def _train(self, losses: Iterable[Tensor]) -> float:
        """Step on each loss as it is made. Returns their mean."""
        return fmean(torch.stack([self._step(loss) for loss in losses]).tolist())

    def _draw(self, count: int, size: int | None = None) -> np.ndarray:
        """The numbers of a minibatch of rows."""
        return self._rng.integers(count, size=size or self.settings.batch_size)
