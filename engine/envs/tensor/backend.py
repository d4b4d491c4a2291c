"""A group of environments that step in tensors, and the `VectorBackend` through which the host can step them too."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.data.columns import Columns, map_columns
from engine.data.transfers import to_device, to_host
from engine.envs.vector import NOT_REPLAYABLE, Step


class TensorBackend(ABC):
    """`advance` stays on the device, and is what a collector calls. `reset` and `step` give arrays."""

    is_pure = False  # `advance` depends on its arguments and on plain draws alone, so it can be compiled

    def __init__(self, name: str, device: torch.device) -> None:
        self.name, self.device = name, device
        self.state = Columns()  # what `advance` carries from one step to the next. Compiled code leaves arrays
        self.calls = 0  # of its methods by `call`, any of which may have changed what `advance` does
        self.quicker_step: Callable[[Columns], Columns] | None = None  # which takes the place of `eager_step`

    @abstractmethod
    def start(self, seed: int) -> Any:
        """Set `state` to that of new episodes, and return their observations."""

    @abstractmethod
    def advance(self, state: Columns, actions: Tensor) -> tuple[Columns, Columns]:
        """The next state, and the columns `obs`, `next_obs`, `reward`, `terminated` and `truncated`, as in a `Step`.

        There is `valid` too if a step may be spent on a reset, and `success` if the environment reports that.
        """

    def stepping(self) -> AbstractContextManager[None]:
        """Calls of `advance` go inside this."""
        return nullcontext()

    def episodes_ended(self) -> None:  # noqa: B027 (optional)
        """The host has seen that some did."""

    def reset(self, seed: int) -> Any:
        return copied_to_host(self.start(seed))

    def step(self, actions: np.ndarray) -> Step:
        with self.stepping():
            made = (self.quicker_step or self.eager_step)(Columns(state=self.state, actions=actions))
        self.state, rows = made["state"], copied_to_host(made["outcome"])
        flags, success = (rows["terminated"], rows["truncated"]), rows.get("success")
        ends = np.logical_or(*flags).nonzero()[0].tolist()
        if ends:
            self.episodes_ended()
        ended = {index: None if success is None else bool(success[index]) for index in ends}
        valid = rows.get("valid", np.ones(len(actions), bool))
        return Step(rows["next_obs"], rows["reward"], *flags, valid, rows["obs"], ended)

    @torch.no_grad()
    def eager_step(self, given: Columns) -> Columns:
        """`advance`, from the columns `state` and `actions` to `state` and `outcome`."""
        state, outcome = self.advance(*(to_device(given[name], self.device) for name in ("state", "actions")))
        return Columns(state=state, outcome=outcome)

    def episodes(self) -> dict[str, Any] | None:
        return None

    def replay(self, saved: Mapping[str, Any]) -> list[str | None]:
        return [NOT_REPLAYABLE]

    @abstractmethod
    def call(self, name: str, *arguments: Any) -> None: ...

    def close(self) -> None:  # noqa: B027 (optional)
        pass


def copied_to_host(columns: Any) -> Any:
    return map_columns(np.copy, to_host(columns))
