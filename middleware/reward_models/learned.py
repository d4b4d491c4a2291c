"""The base of reward models with networks: seeded weights, an optimiser, a device and saved state."""

from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from functools import cached_property
from statistics import fmean
from typing import Any, ClassVar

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


class LearnedRewardModel:
    """Subclass it with `make_networks`, `compute_reward`, and an `update(batch)` that calls `optimize`.

    Its networks and batches are on `device`. Checkpoints hold `rng` and the `saved_parts`.
    """

    name: str  # in logs, and for its seed; by default the class's
    works_on_device: bool = True
    needs_float64: ClassVar[bool] = False  # and so the host, if the device has none

    def __init__(self, cfg: Mapping[str, Any], learning_rate: float = 1e-3) -> None:
        if not hasattr(self, "name"):
            self.name = type(self).__name__
        self._seed, self._learning_rate = EngineSettings.of(cfg).seed, learning_rate
        self.rng = task.rng(self.name)
        device = choose_device(task.settings.run.device)
        if self.needs_float64 and widest_float(device) is not torch.float64:
            self.works_on_device = False
        self.device = device if self.works_on_device else torch.device("cpu")

    def make_networks(self) -> dict[str, nn.Module]:
        """By the names that they have in `networks`."""
        return {}

    def compute_reward(self, rows: Columns) -> Tensor:
        """One number for each row. The rows are tensors on `device`, and no gradient is kept."""
        raise NotImplementedError(f"{type(self).__name__} needs compute_reward(rows), with one number for each row.")

    @cached_property
    def networks(self) -> Any:
        """An `nn.ModuleDict`. It is built on first use, so never in a process that only collects."""
        with seeded_weights(self._seed, self.name):
            return nn.ModuleDict(self.make_networks()).to(self.device)

    @torch.no_grad()
    def estimate(self, batch: Batch) -> Tensor:
        """It takes batches from anywhere, so that another model can call it with the host's."""
        rows = to_tensors(batch)
        if device_of(rows) is not None:
            return self.compute_reward(self.on_device(rows))
        if self.device.type == "cpu":
            return self.compute_reward(rows)
        return self.compute_reward(self.on_device(rows)).cpu()

    def optimize(self, loss: Tensor) -> Tensor:
        """Take one step of Adam on all the networks. Returns the loss unread, since to read it is to wait."""
        self._optimizer.step(torch.autograd.grad(loss, self._optimizer.parameters, materialize_grads=True))
        return loss.detach()

    def on_device(self, batch: Any) -> Any:
        """A batch, an array or a tensor, as tensors on `device`."""
        return to_device(batch, self.device)

    def saved_parts(self) -> dict[str, Any]:
        """All that has a `state_dict`, by name. Extend it to put more in checkpoints."""
        return {"networks": self.networks, "optimizer": self._optimizer} if self.networks else {}

    def state_dict(self) -> dict[str, Any]:
        parts = {name: part.state_dict() for name, part in self.saved_parts().items()}
        return deepcopy({**parts, "rng": self.rng.bit_generator.state})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, part in self.saved_parts().items():
            part.load_state_dict(state[name])
        self.rng.bit_generator.state = state["rng"]

    @cached_property
    def _optimizer(self) -> Adam:
        trained = [parameter for parameter in self.networks.parameters() if parameter.requires_grad]
        return Adam(trained, torch.tensor(self._learning_rate, device=self.device))

    def _one_pass(self, count: int, size: int, loss_of: Callable[[Tensor], Tensor]) -> float:
        """Train on `count` rows in shuffled minibatches, which `loss_of` gets by number. Returns the mean loss."""
        return self._train(map(loss_of, self.on_device(self.rng.permutation(count)).split(size)))

    def _train(self, losses: Iterable[Tensor]) -> float:
        """Step on each loss as it is made. Returns their mean."""
        return fmean(torch.stack([self.optimize(loss) for loss in losses]).tolist())
