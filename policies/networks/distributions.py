"""Distributions over actions. Sampling is a pure function of noise drawn beforehand, so that it can be traced."""

import math
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from engine.errors import TreadleError

_MASKED = -1e20  # finite, so that a masked action's probability of 0 times its log is 0 and not NaN


class ActionDistribution:
    """A distribution for each row of `inputs`, a model's [B, input_size] output. Its figures are [B]."""

    def __init__(self, inputs: Tensor, space: Any) -> None:
        if not isinstance(inputs, Tensor):
            raise TreadleError(f"The model's forward should return one tensor, not a {type(inputs).__name__}.")
        if inputs.ndim != 2 or inputs.shape[1] != self.input_size(space):
            raise TreadleError(
                f"For {space} the model should return [batch, {self.input_size(space)}], not {list(inputs.shape)}."
            )
        self.inputs, self.space = inputs, space

    @staticmethod
    def input_size(space: Any) -> int:
        raise NotImplementedError

    @staticmethod
    def noise(rng: np.random.Generator, rows: int, space: Any) -> np.ndarray:
        raise NotImplementedError

    def masked(self, mask: Tensor) -> Self:
        """Keep to the actions where the [B, actions] `mask` is true, and return this distribution."""
        raise NotImplementedError

    def sample(self, noise: Tensor, **exploration: Tensor) -> Tensor:
        raise NotImplementedError

    def sample_with_log_prob(self, normal: Tensor) -> tuple[Tensor, Tensor]:
        """The action for these standard normal draws, and its log density. Gradients flow through both."""
        raise NotImplementedError

    def mode(self) -> Tensor:
        raise NotImplementedError

    def log_prob(self, action: Tensor) -> Tensor:
        raise NotImplementedError

    def entropy(self) -> Tensor:
        raise NotImplementedError

    def kl(self, other: Any) -> Tensor:
        """KL(self || other)."""
        raise NotImplementedError


class _OverDiscrete(ActionDistribution):
    """Input i stands for the action `space.start + i`. `scores` are the inputs, with masked ones far below all."""

    def __init__(self, inputs: Tensor, space: Any) -> None:
        super().__init__(inputs, space)
        self.scores = inputs
        self.allowed: Tensor | None = None

    @staticmethod
    def input_size(space: Any) -> int:
        return int(space.n)

    def masked(self, mask: Tensor) -> Self:
        self.allowed = or_all(mask)
        self.scores = self.inputs.masked_fill(~self.allowed, _MASKED)
        return self

    def mode(self) -> Tensor:
        return self._action(self.scores.argmax(1))

    def of_action(self, table: Tensor, action: Tensor) -> Tensor:
        """Each row's entry for its action, from a [B, actions] or [B, actions, size] table."""
        # A mask and a sum compile to plain loops, and the gradient of a gather does not.
        chosen = self._action(torch.arange(table.shape[1], device=table.device)) == action.reshape(table.shape[0], 1)
        return torch.where(chosen if table.ndim == 2 else chosen.unsqueeze(2), table, 0).sum(1)

    def _action(self, index: Tensor) -> Tensor:
        return index + int(self.space.start) if self.space.start else index


class Categorical(_OverDiscrete):
    """The inputs are logits."""

    @staticmethod
    def noise(rng: np.random.Generator, rows: int, space: Any) -> np.ndarray:
        return rng.gumbel(size=(rows, space.n)).astype(np.float32)

    def sample(self, noise: Tensor, **exploration: Tensor) -> Tensor:
        return self._action((self.scores + noise).argmax(1))

    def probs(self) -> Tensor:
        """[B, actions]."""
        return self.scores.softmax(1)

    def log_prob(self, action: Tensor) -> Tensor:
        return self.of_action(self.scores.log_softmax(1), action)

    def entropy(self) -> Tensor:
        log_probs = self.scores.log_softmax(1)
        return -(log_probs.exp() * log_probs).sum(1)

    def kl(self, other: Any) -> Tensor:
        return categorical_kl(self.scores.log_softmax(1), other.scores.log_softmax(1))


class EpsilonGreedy(_OverDiscrete):
    """The inputs are Q-values. With probability `epsilon` the action is uniform over the allowed ones."""

    @staticmethod
    def noise(rng: np.random.Generator, rows: int, space: Any) -> np.ndarray:
        return rng.random((2, rows), np.float32)

    def sample(self, noise: Tensor, **exploration: Tensor) -> Tensor:
        if "epsilon" not in exploration:
            raise TreadleError('EpsilonGreedy needs epsilon. Give build_policy defaults={"explore": {"epsilon": 0.1}}.')
        if self.allowed is None:
            uniform = (noise[1] * int(self.space.n)).long()
        else:
            counts = self.allowed.float().cumsum(1)
            uniform = (counts <= noise[1].unsqueeze(1) * counts[:, -1:]).sum(1)
        return self._action(torch.where(noise[0] < exploration["epsilon"], uniform, self.scores.argmax(1)))

    def value(self, action: Tensor) -> Tensor:
        return self.of_action(self.inputs, action)

    def best_value(self) -> Tensor:
        return self.scores.amax(1)


class Gaussian(ActionDistribution):
    """The inputs are the means, then the log deviations, of independent components. Samples are not clipped."""

    def __init__(self, inputs: Tensor, space: Any) -> None:
        super().__init__(inputs, space)
        half = inputs.shape[1] // 2
        self.mean, self.log_std = inputs[:, :half], inputs[:, half:]

    @staticmethod
    def input_size(space: Any) -> int:
        return 2 * math.prod(space.shape)

    @staticmethod
    def noise(rng: np.random.Generator, rows: int, space: Any) -> np.ndarray:
        return rng.standard_normal((rows, math.prod(space.shape)), np.float32)

    def sample(self, noise: Tensor, **exploration: Tensor) -> Tensor:
        return (self.mean + self.log_std.exp() * noise).reshape(-1, *self.space.shape)

    def sample_with_log_prob(self, normal: Tensor) -> tuple[Tensor, Tensor]:
        return self.sample(normal), self.log_prob_of_standard(normal)

    def mode(self) -> Tensor:
        return self.mean.reshape(-1, *self.space.shape)

    def log_prob(self, action: Tensor) -> Tensor:
        return self.log_prob_of_standard((action.reshape(self.mean.shape) - self.mean) * (-self.log_std).exp())

    def log_prob_of_standard(self, standard: Tensor) -> Tensor:
        """Of the action that lies this many deviations from the mean."""
        return (-0.5 * standard.square() - self.log_std - 0.5 * math.log(2 * math.pi)).sum(1)

    def entropy(self) -> Tensor:
        return (self.log_std + 0.5 * math.log(2 * math.pi * math.e)).sum(1)

    def kl(self, other: Any) -> Tensor:
        spread = ((2 * self.log_std).exp() + (self.mean - other.mean).square()) * (-2 * other.log_std).exp()
        return (other.log_std - self.log_std + 0.5 * (spread - 1)).sum(1)


def _gumbel(rows: int, space: Any, device: torch.device) -> Tensor:
    return -torch.empty(rows, int(space.n), device=device).exponential_().log()


def _normal(rows: int, space: Any, device: torch.device) -> Tensor:
    return torch.randn(rows, math.prod(space.shape), device=device)


# With thousands of copies on a device, drawing these on the host would take longer than the rollout does.
TENSOR_NOISE = {Categorical.noise: _gumbel, Gaussian.noise: _normal}


def noises(kind: type[ActionDistribution], rng: np.random.Generator, steps: int, rows: int, space: Any) -> Any:
    """A sequence of what so many calls of `kind.noise` give. Where one draw gives the same numbers, it is an array."""
    if kind.noise in (Categorical.noise, Gaussian.noise):
        return kind.noise(rng, steps * rows, space).reshape(steps, rows, -1)
    if kind.noise is EpsilonGreedy.noise:
        return kind.noise(rng, steps * rows, space).reshape(steps, 2, rows)
    return [kind.noise(rng, rows, space) for _ in range(steps)]


def or_all(mask: Tensor) -> Tensor:
    """A row that allows nothing, as an episode's last observation may, counts as having no mask."""
    return mask | ~mask.any(1, keepdim=True)


def categorical_kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    """KL(p || q) for each row of [B, choices] log-probabilities."""
    return (log_p.exp() * (log_p - log_q)).sum(1)
