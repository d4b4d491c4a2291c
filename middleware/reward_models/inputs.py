"""What a reward model's networks read, for any space."""

from collections.abc import Mapping, Sequence
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from engine.data.batch import as_array, to_tensors
from engine.data.columns import Columns
from engine.data.moments import RunningMoments
from engine.envs.spaces import SpaceReader, leaf_spaces, to_env_actions
from policies.networks.encoding import FlatEncoder
from policies.networks.front import make_front
from policies.networks.images import is_image
from policies.networks.models import MLP
from policies.settings.base import ModelSettings

_CONSTANT = 1e-8  # a variance under this gives no scale to measure by


class ActionFeatures:
    """Actions as the environment got them: clipped, and with choices one-hot."""

    def __init__(self, space: Space) -> None:
        self._space, self._reader, self._encoder = space, SpaceReader(space), FlatEncoder(space)
        self.size = self._encoder.size

    def __call__(self, action: Any) -> Tensor:
        taken = self._reader.batch(to_env_actions(self._space, as_array(action)))
        return self._encoder(to_tensors({"action": taken})["action"])


class Inputs:
    """Observations, and actions if there is an `action_space`, as one standardised `vector` and the `images`."""

    def __init__(self, observation_space: Space, action_space: Space | None = None, clip: float = 5.0) -> None:
        parts = dict(leaf_spaces(observation_space))
        self.images = {path: space for path, space in parts.items() if is_image(space)}
        self._others = {path: FlatEncoder(space) for path, space in parts.items() if path not in self.images}
        self._actions = None if action_space is None else ActionFeatures(action_space)
        self.size = sum(each.size for each in (*self._others.values(), self._actions) if each is not None)
        self.moments, self._clip = RunningMoments((self.size,)), clip

    def __call__(self, obs: Any, action: Any = None) -> Columns:
        standard = (self._vector(obs, action) - self.moments.mean) / self._deviation()
        vector = torch.from_numpy(standard.clip(-self._clip, self._clip).astype(np.float32))
        return Columns({f"image{index}": _at(obs, path) for index, path in enumerate(self.images)}, vector=vector)

    def count(self, obs: Any, action: Any = None) -> None:
        self.moments.update(self._vector(obs, action))

    def _deviation(self) -> np.ndarray:
        return self.moments.deviation

    def _vector(self, obs: Any, action: Any) -> np.ndarray:
        blocks = [encoder(_at(obs, path)) for path, encoder in self._others.items()]
        if self._actions is not None:
            blocks.append(self._actions(action))
        return torch.cat(blocks, dim=1).numpy() if blocks else np.zeros((len(_at(obs, next(iter(self.images)))), 0))


class RowInputs(Inputs):
    """A row's `obs` and `action`; or with no `action_space` its `next_obs`, which is what the action led to.

    The scale is that of the demonstrations. A number that never varies in them keeps its own.
    """

    def of(self, rows: Mapping[str, Any]) -> Columns:
        return self(*self._read(rows))

    def count_rows(self, rows: Mapping[str, Any]) -> None:
        self.count(*self._read(rows))

    def _read(self, rows: Mapping[str, Any]) -> tuple[Any, Any]:
        tensors = to_tensors(rows)
        return (tensors["next_obs"], None) if self._actions is None else (tensors["obs"], tensors["action"])

    def _deviation(self) -> np.ndarray:
        return np.where(self.moments.variance < _CONSTANT, 1, self.moments.deviation)


class InputNetwork(MLP):
    """What `Inputs` gives, to [B, sizes[-1]]. Each image has convolutions of its own."""

    def __init__(self, inputs: Inputs, sizes: Sequence[int], activation: str = "relu") -> None:
        encoders = [make_front(space, ModelSettings())[0] for space in inputs.images.values()]
        super().__init__([inputs.size + sum(each.size for each in encoders), *sizes], activation, output_gain=1)
        self.encoders = nn.ModuleList(encoders)

    def forward(self, features: Any) -> Tensor:
        seen = [encoder(features[f"image{index}"]) for index, encoder in enumerate(self.encoders)]
        return super().forward(torch.cat([features["vector"], *seen], dim=1) if seen else features["vector"])


def _at(obs: Any, path: tuple[str, ...]) -> Tensor:
    return reduce(getitem, path, obs)
