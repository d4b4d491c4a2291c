"""The base of reward models with networks: seeded weights, an optimiser, a device and saved state."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import deepcopy
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from statistics import fmean
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from engine.config.schema import EngineSettings, setting
from engine.data.batch import Batch
from engine.data.columns import Columns, row_count, select, take
from engine.data.transfers import copied, device_of, opened, take_rows, to_device, to_host
from engine.devices import choose_device, widest_float
from engine.errors import TreadleError
from engine.runner.task import task
from engine.seeding import seeded_weights
from middleware.reward_models.marks import read_by, takes_columns
from policies.core.hooks import Phase
from policies.core.runtime import Runtime
from policies.execution.compile_plan import CompilePlan, plan_beside_policy, work_of
from policies.execution.compiled import Compiled, compiled
from policies.execution.optimizers import Adam, gradients_of
from policies.execution.updater import Updater

_COUNTED = "is_not_padding"  # a column
_STEADY_CALLS = 3  # in a row on one row count, after which it is compiled though it cannot be padded


class LearnedRewardModel:
    """Subclass it with `make_networks`, `compute_reward`, and `compute_loss` if it learns all along.

    Those two are compiled where they can be. Its networks and batches are on `device`. Checkpoints hold `rng` and the
    `saved_parts`.
    """

    name: str  # in logs, and for its seed; by default the class's
    works_on_device: bool = True
    needs_float64: ClassVar[bool] = False  # and so the host, if the device has none
    compile: bool = True  # false keeps it eager
    audited: bool = False  # its estimate stands in for the true reward, and is held against that
    batch_size: int = 256  # of the minibatches of `update`
    _unwatched_properties = ()  # compiled code is checked for changes to its properties

    def __init__(self, cfg: Mapping[str, Any], learning_rate: float = 1e-3) -> None:
        if not hasattr(self, "name"):
            self.name = type(self).__name__
        self._seed, self._learning_rate = EngineSettings.of(cfg).seed, learning_rate
        self.rng, self._runtime = task.rng(self.name), Runtime.current()
        self._compiled: dict[str, Compiled] = {}  # by the name of a method
        self._replayed = setting(cfg, "policy.learn.updates_per_step", None), setting(cfg, "policy.learn.batch_size", 1)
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

    def compute_loss(self, rows: Columns) -> Tensor:
        """A scalar, or one number for each row, whose mean the networks learn to lower."""
        raise NotImplementedError(f"{type(self).__name__} needs compute_loss(rows) to learn from a batch.")

    @cached_property
    def networks(self) -> Any:
        """An `nn.ModuleDict`. It is built on first use, so never in a process that only collects."""
        with seeded_weights(self._seed, self.name):
            return nn.ModuleDict(self.make_networks()).to(self.device)

    @takes_columns
    def estimate(self, batch: Batch) -> Tensor:
        """It takes batches from anywhere, so that another model can call it with the host's."""
        reward = self._evaluated("compute_reward", self._placed(read_by(self.compute_reward, batch)))
        return reward.cpu() if self.device.type != "cpu" and device_of(opened(batch)) is None else reward

    @takes_columns
    def update(self, batch: Batch) -> Mapping[str, Any]:
        """If there is a `compute_loss`, make one pass over the batch in shuffled minibatches."""
        return self._one_pass(self._placed(read_by(self.compute_loss, batch))) if self._has_loss() else {}

    def learn_on_batch(self, rows: Mapping[str, Any]) -> dict[str, float]:
        """Take one step of Adam down `compute_loss(rows)`. The rows are any columns, which may be nested."""
        return self._learn([self._for_loss(self._placed(Columns(rows)))])

    def optimize(self, loss: Tensor) -> Tensor:
        """Take one eager step of Adam down any loss. Returns the loss unread, since to read it is to wait."""
        self._optimizer.step(gradients_of(loss, self._optimizer.parameters, zeros_if_unused=True))
        return loss.detach()

    def on_device(self, batch: Any) -> Any:
        """A batch, an array or a tensor, as tensors on `device`."""
        return to_device(batch, self.device)

    def saved_parts(self) -> dict[str, Any]:
        """All that has a `state_dict`, by name. Extend it to put more in checkpoints."""
        return {"networks": self.networks, "optimizer": self._optimizer} if self.networks else {}

    def state_dict(self) -> dict[str, Any]:
        parts = {name: part.state_dict() for name, part in self.saved_parts().items()}
        return deepcopy({**parts, "rng": self.rng.bit_generator.state, "compiled": self._plan.state_dict()})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, part in self.saved_parts().items():
            part.load_state_dict(state[name])
        self.rng.bit_generator.state = state["rng"]
        if "compiled" in state:
            self._plan.load_state_dict(state["compiled"])
        self._compiled.clear()  # it may hold Python values that have now been replaced
        vars(self).pop("_updater", None)

    @cached_property
    def _optimizer(self) -> Adam:
        trained = [parameter for parameter in self.networks.parameters() if parameter.requires_grad]
        return Adam(trained, torch.tensor(self._learning_rate, device=self.device))

    @cached_property
    def _plan(self) -> CompilePlan:
        runtime = self._runtime if self.compile else replace(self._runtime, compile=False)
        rate, rows = self._replayed if self._replayed[0] else (1 / self.batch_size, self.batch_size)
        work = work_of(runtime.env_steps * rate, rows or 1, self.networks)
        return plan_beside_policy(f"The reward model {self.name}", runtime, self.device, work)

    @cached_property
    def _updater(self) -> Updater:
        self._get_ready()
        phase = Phase("loss", LearnedRewardModel._mean_loss, self.networks.parameters())
        advice, patience = "Lower its learning_rate.", self._patience("compute_loss")
        return Updater(self, [phase], lambda _: self._optimizer, self._plan, advice=advice, patience=patience)

    @cached_property
    def _can_pad(self) -> bool:
        """Batch norm would count the padding. A graph gives what eager torch does bit for bit, and so has none."""
        return self.device.type == "cpu" and not any(isinstance(each, _BatchNorm) for each in self.networks.modules())

    def _may_pad(self, method: str) -> bool:
        return self._can_pad and getattr(getattr(self, method), "row_wise", False)

    def _patience(self, method: str) -> int:
        return 1 if self._may_pad(method) else _STEADY_CALLS

    def _placed(self, batch: Any) -> Columns:
        """Columns on `device`. On a CPU they are arrays, which are quicker to move about than tensors."""
        return to_host(batch) if self.device.type == "cpu" else self.on_device(batch)

    def _get_ready(self) -> None:
        """Do the set-up that is otherwise done on first use, and must not be traced."""

    def _has_learned(self) -> bool:
        return True

    def _has_loss(self) -> bool:
        return type(self).compute_loss is not LearnedRewardModel.compute_loss

    def _evaluated(self, method: str, rows: Columns) -> Tensor:
        """What the method of this name gives for the rows, with no gradient. They stay as they are."""
        if method not in self._compiled:
            self._get_ready()
            function = partial(_as_column, getattr(self, method))
            self._compiled[method] = compiled(function, self._plan, method, patience=self._patience(method))
        count = row_count(rows)
        is_padded = self._plan.allows(method) and self._may_pad(method) and len(_padding(count)[0]) > count
        padded = take(rows, _padding(count)[0]) if is_padded else rows
        if not count or (program := self._compiled[method].find(padded)) is None:
            with torch.no_grad():
                return getattr(self, method)(self.on_device(copied(rows)))
        numbers = program(padded)["result"]
        numbers = numbers[:count] if is_padded else numbers
        return torch.from_numpy(numbers) if isinstance(numbers, np.ndarray) else numbers.clone()

    def _mean_loss(self, rows: Columns) -> Tensor:
        counted = rows.get(_COUNTED)
        losses = self.compute_loss(Columns({name: column for name, column in rows.items() if name != _COUNTED}))
        if counted is None:
            return losses.mean() if isinstance(losses, Tensor) else losses
        if losses.shape != counted.shape:
            raise TreadleError(
                f"{type(self).__name__}.compute_loss is row_wise, so it should give one number for each of "
                f"{len(counted)} rows (got shape {list(losses.shape)})."
            )
        return (losses * counted).sum() / counted.sum()

    def _one_pass(self, rows: Columns) -> dict[str, float]:
        """Train on the rows in shuffled minibatches."""
        count = row_count(rows)
        if count <= self.batch_size:  # their order then changes nothing
            return self._learn([self._for_loss(copied(rows))])
        return self._learn(self._minibatches(take_rows(rows, self.rng.permutation(count))))

    def _minibatches(self, rows: Columns) -> Iterator[Columns]:
        count, size = row_count(rows), self.batch_size
        parts = [rows] if count <= size else [select(rows, slice(at, at + size)) for at in range(0, count, size)]
        return map(self._for_loss, parts)

    def _for_loss(self, rows: Columns) -> Columns:
        if not (self._plan.compiles and self._may_pad("compute_loss")):
            return rows
        places, counted = _padding(count := row_count(rows))
        return Columns(rows if len(places) == count else take(rows, places), **{_COUNTED: counted})

    def _learn(self, minibatches: Iterable[Columns]) -> dict[str, float]:
        """Step on each, and give the mean loss."""
        return {"loss": fmean([stats["loss"] for stats in self._updater.update_in_turn(minibatches)])}


@lru_cache(64)
def _padding(count: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows to take so as to have one of a few counts, and which of them are no repeats."""
    step = min(max(2 ** (count.bit_length() - 3), 4), 128)  # from 16 rows on, at most a quarter more
    places = np.arange(count if count <= 4 else count + -count % step)
    return places % max(count, 1), places < count


@torch.no_grad()
def _as_column(method: Callable[[Columns], Tensor], rows: Columns) -> Columns:
    return Columns(result=torch.as_tensor(method(rows)))
