"""Actions with several components: MultiDiscrete, MultiBinary, Dict and Tuple."""

import math
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from engine.envs.spaces import leaf_spaces
from policies.networks.distributions import ActionDistribution, Categorical, Gaussian


class Factor(NamedTuple):
    """A Box, or `copies` choices in a row from one Discrete."""

    space: Any
    copies: int = 1

    @property
    def is_choice(self) -> bool:
        return isinstance(self.space, spaces.Discrete)

    @property
    def components(self) -> int:
        return self.copies * math.prod(self.space.shape)

    @property
    def outputs(self) -> int:
        """The number of its logits or means."""
        return self.copies * int(self.space.n) if self.is_choice else self.components


def factors_of(space: Space) -> list[Factor]:
    return [factor for _, leaf in leaf_spaces(space) for factor in _factors_of_leaf(leaf)]


def _factors_of_leaf(space: Any) -> list[Factor]:
    if isinstance(space, spaces.MultiBinary):
        return [Factor(spaces.Discrete(2), math.prod(space.shape))]
    if not isinstance(space, spaces.MultiDiscrete):
        return [Factor(space)]
    runs = groupby(zip(space.nvec.ravel().tolist(), space.start.ravel().tolist(), strict=True))
    return [Factor(spaces.Discrete(n, start=start), len(list(run))) for (n, start), run in runs]


class Joint(ActionDistribution):
    """Independent components. The inputs are the logits or the mean of each in turn, then the means' log deviations.

    Like choices that follow one another are rows of one Categorical, so a long MultiBinary costs what one bit does.
    """

    def __init__(self, inputs: Tensor, space: Any) -> None:
        super().__init__(inputs, space)
        self._factors = factors_of(space)
        deviations = [factor.outputs for factor in self._factors if not factor.is_choice]
        blocks = list(_blocks(inputs, [*(factor.outputs for factor in self._factors), *deviations]))
        log_stds = iter(blocks[len(self._factors) :])
        self._parts: list[ActionDistribution] = [
            Categorical(block.reshape(-1, int(factor.space.n)), factor.space)
            if factor.is_choice
            else Gaussian(torch.cat([block, next(log_stds)], dim=1), factor.space)
            for factor, block in zip(self._factors, blocks, strict=False)
        ]

    @staticmethod
    def input_size(space: Any) -> int:
        return sum(factor.outputs * (1 if factor.is_choice else 2) for factor in factors_of(space))

    @staticmethod
    def noise(rng: np.random.Generator, rows: int, space: Any) -> np.ndarray:
        blocks = [
            (Categorical if factor.is_choice else Gaussian).noise(rng, rows * factor.copies, factor.space)
            for factor in factors_of(space)
        ]
        return np.concatenate([block.reshape(rows, -1) for block in blocks], axis=1)

    def masked(self, mask: Tensor) -> Self:
        self._parts = [part.masked(block) for part, block in self._with_blocks(mask, "outputs")]
        return self

    def sample(self, noise: Tensor, **exploration: Tensor) -> Tensor:
        return self._joined(part.sample(block) for part, block in self._with_blocks(noise, "outputs"))

    def mode(self) -> Tensor:
        return self._joined(part.mode() for part in self._parts)

    def log_prob(self, action: Tensor) -> Tensor:
        flat = action.reshape(self.inputs.shape[0], -1)
        return self._total(part.log_prob(block) for part, block in self._with_blocks(flat, "components"))

    def entropy(self) -> Tensor:
        return self._total(part.entropy() for part in self._parts)

    def kl(self, other: Any) -> Tensor:
        return self._total(own.kl(theirs) for own, theirs in zip(self._parts, other._parts, strict=True))

    def _with_blocks(self, table: Tensor, width: str) -> Iterator[tuple[ActionDistribution, Tensor]]:
        """Each part with its own columns of `table`, in as many rows as the part has."""
        blocks = _blocks(table, [getattr(factor, width) for factor in self._factors])
        for part, block in zip(self._parts, blocks, strict=True):
            yield part, block.reshape(part.inputs.shape[0], -1)

    def _side_by_side(self, values: Iterable[Tensor]) -> Tensor:
        return torch.cat([value.reshape(self.inputs.shape[0], -1) for value in values], dim=1)

    def _joined(self, actions: Iterable[Tensor]) -> Tensor:
        if self.space.shape is None:
            return self._side_by_side(action.float() for action in actions)
        return self._side_by_side(actions).reshape(-1, *self.space.shape)

    def _total(self, figures: Iterable[Tensor]) -> Tensor:
        return self._side_by_side(figures).sum(1)


def _blocks(table: Tensor, widths: Iterable[int]) -> Iterator[Tensor]:
    start = 0
    for width in widths:
        yield table[:, start : start + width]
        start += width


def distribution_for(space: Space) -> type[ActionDistribution]:
    if isinstance(space, spaces.Discrete):
        return Categorical
    return Gaussian if isinstance(space, spaces.Box) else Joint
