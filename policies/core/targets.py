"""Target networks."""

from copy import deepcopy
from typing import Literal

import torch
from torch import Tensor, nn

from engine.compiler.foreach import foreach

Unit = Literal["env_steps", "updates"]


class Target:
    """A frozen copy that moves `tau` of the way to its online network once every `period` units."""

    def __init__(self, online: nn.Module, tau: float, period: int, unit: Unit, into: nn.Module | None = None) -> None:
        self.network = (deepcopy(online) if into is None else into).requires_grad_(False).eval()
        self._online, self._tau, self._period, self._unit = online, tau, period, unit

    @property
    def moves_every_update(self) -> bool:
        """Such a target moves inside the update, where it can be compiled."""
        return self._unit == "updates" and self._period == 1

    def count(self, unit: Unit, before: int, now: int) -> None:
        periods = now // self._period - before // self._period
        if unit == self._unit and periods > 0 and not self.moves_every_update:
            self.move(periods)

    def sync(self) -> None:
        self.network.load_state_dict(self._online.state_dict())

    @torch.no_grad()
    def move(self, times: int = 1) -> None:
        own, online = list[Tensor](self.network.parameters()), list[Tensor](self._online.parameters())
        if own and self._tau == 1:
            foreach("copy_", own, online)
        elif own:
            foreach("lerp_", own, online, 1 - (1 - self._tau) ** times)
        for own_buffer, online_buffer in zip(self.network.buffers(), self._online.buffers(), strict=True):
            own_buffer.copy_(online_buffer)
