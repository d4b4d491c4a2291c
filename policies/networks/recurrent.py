"""Recurrent cells, each in two parts so that only what depends on the state has to run one step at a time."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn


class LSTM(nn.Module):
    """A step is `cell(cell.from_input(features), state)`."""

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__()
        self.size = size
        self.from_input = nn.Linear(inputs, 4 * size)
        self.from_hidden = nn.Linear(size, 4 * size, bias=False)
        nn.init.zeros_(self.from_input.bias)
        nn.init.ones_(self.from_input.bias[size : 2 * size])  # the forget gate starts mostly open

    def initial_state(self) -> dict[str, Tensor]:
        return {"hidden": torch.zeros(self.size), "cell": torch.zeros(self.size)}

    def forward(self, projected: Tensor, state: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        write, keep, candidate, read = (projected + self.from_hidden(state["hidden"])).chunk(4, dim=1)
        cell = keep.sigmoid() * state["cell"] + write.sigmoid() * candidate.tanh()
        hidden = read.sigmoid() * cell.tanh()
        return hidden, {"hidden": hidden, "cell": cell}


class GRU(nn.Module):
    """Cho 2014, with the reset gate after the product with the state, as in `nn.GRU`. It is used as `LSTM` is."""

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__()
        self.size = size
        self.from_input, self.from_hidden = nn.Linear(inputs, 3 * size), nn.Linear(size, 3 * size)
        nn.init.zeros_(self.from_input.bias)
        nn.init.zeros_(self.from_hidden.bias)

    def initial_state(self) -> dict[str, Tensor]:
        return {"hidden": torch.zeros(self.size)}

    def forward(self, projected: Tensor, state: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        reset, keep, candidate = projected.chunk(3, dim=1)
        past_reset, past_keep, past = self.from_hidden(state["hidden"]).chunk(3, dim=1)
        candidate = (candidate + (reset + past_reset).sigmoid() * past).tanh()
        hidden = candidate + (keep + past_keep).sigmoid() * (state["hidden"] - candidate)
        return hidden, {"hidden": hidden}


CELLS: dict[str, type[LSTM | GRU]] = {"lstm": LSTM, "gru": GRU}
