"""What a reward model's networks read, for any space."""

from collections.abc import Mapping, Sequence
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from engine.data.batch import to_tensors
from engine.data.columns import Columns, merge_axes
from engine.data.moments import RunningMoments, moments_of
from engine.data.transfers import device_of, opened, to_device, to_host
from engine.envs.spaces import leaf_spaces, parts_of
from engine.envs.tensor.spaces import EnvActions
from middleware.reward_models.streams import flags_of
from policies.networks.encoders import encoder_and_sizes
from policies.networks.flattening import FlatEncoder
from policies.networks.images import is_image
from policies.networks.models import MLP
from policies.networks.settings import ModelSettings

_CONSTANT = 1e-8  # a variance under this gives no scale to measure by
_HOST = torch.device("cpu")


class ActionFeatures:
    """Actions as the environment got them: clipped, and with choices one-hot."""

    def __init__(self, space: Space, device: torch.device = _HOST) -> None:
        self._space, self._taken, self._encoder = space, EnvActions(space, device), FlatEncoder(space).to(device)
        self.size = self._encoder.size

    def __call__(self, action: Any) -> Tensor:
        return self._encoder(_named(self._space, self._taken(to_tensors(action))))


class Inputs:
    """Observations, and actions if there is an `action_space`, as one standardised `vector` and the `images`.

    They are given, and come back, as tensors on the `device`.
    """

    def __init__(
        self, observation_space: Space, device: torch.device, action_space: Space | None = None, clip: float = 5.0
    ) -> None:
        parts, self._device = dict(leaf_spaces(observation_space)), device
        self.images = {path: space for path, space in parts.items() if is_image(space)}
        self._others = {path: FlatEncoder(space).to(device) for path, space in parts.items() if path not in self.images}
        self._actions = None if action_space is None else ActionFeatures(action_space, device)
        self.size = sum(each.size for each in (*self._others.values(), self._actions) if each is not None)
        self.moments, self._clip = RunningMoments((self.size,)), clip
        self._scale = Columns()  # the device's copy of the moments
        self._scale_of: np.ndarray | None = None  # the mean that it was made for

    def __call__(self, obs: Any, action: Any = None) -> Columns:
        if self._scale_of is not self.moments.mean:
            self._scale_of = self.moments.mean
            scale = Columns(mean=self.moments.mean, deviation=self._deviation())
            self._scale = scale if self._device.type == "cpu" else to_device(scale, self._device)  # NumPy is quicker
        standard = (opened(self._vector(obs, action)) - self._scale["mean"]) / self._scale["deviation"]
        vector = to_tensors(standard.clip(-self._clip, self._clip)).float()
        return Columns({f"image{index}": _at(obs, path) for index, path in enumerate(self.images)}, vector=vector)

    def count_fragment(self, fragment: Columns) -> Columns:
        """Count each valid `next_obs`. Returns the `flags_of` the fragment, which cross in the same copy."""
        moments = moments_of(self._vector(merge_axes(fragment["next_obs"]), None), fragment["valid"].flatten())
        flags = flags_of(fragment)
        if device_of(moments) is not None:
            flags, moments = to_host(Columns(flags=flags, moments=moments)).values()
        self.moments.merge(moments)
        return opened(flags)

    def _deviation(self) -> np.ndarray:
        return self.moments.deviation

    def _vector(self, obs: Any, action: Any) -> Tensor:
        blocks = [encoder(_at(obs, path)) for path, encoder in self._others.items()]
        if self._actions is not None:
            blocks.append(self._actions(action))
        if not blocks:
            return torch.zeros(len(_at(obs, next(iter(self.images)))), 0, device=self._device)
        return torch.cat(blocks, dim=1)


class RowInputs(Inputs):
    """A row's `obs` and `action`; or with no `action_space` its `next_obs`, which is what the action led to.

    The scale is that of the demonstrations. A number that never varies in them keeps its own.
    """

    def of(self, rows: Mapping[str, Any]) -> Columns:
        return self(*self._read(rows))

    def count_rows(self, rows: Mapping[str, Any]) -> None:
        self.moments.update(self._vector(*self._read(rows)))

    def _read(self, rows: Mapping[str, Any]) -> tuple[Any, Any]:
        given = to_tensors(rows)
        read = {"obs": given["next_obs"]} if self._actions is None else {key: given[key] for key in ("obs", "action")}
        read = to_device(read, self._device)
        return read["obs"], read.get("action")

    def _deviation(self) -> np.ndarray:
        return np.where(self.moments.variance < _CONSTANT, 1, self.moments.deviation)


class InputNetwork(MLP):
    """What `Inputs` gives, to [B, sizes[-1]]. Each image has convolutions of its own."""

    def __init__(self, inputs: Inputs, sizes: Sequence[int], activation: str = "relu") -> None:
        encoders = [encoder_and_sizes(space, ModelSettings())[0] for space in inputs.images.values()]
        super().__init__([inputs.size + sum(each.size for each in encoders), *sizes], activation, output_gain=1)
        self.encoders = nn.ModuleList(encoders)

    def forward(self, features: Any) -> Tensor:
        seen = [encoder(features[f"image{index}"]) for index, encoder in enumerate(self.encoders)]
        return super().forward(torch.cat([features["vector"], *seen], dim=1) if seen else features["vector"])


def _named(space: Space, value: Any) -> Any:
    """With a Tuple's parts under the names that they have as columns."""
    if (parts := parts_of(space)) is None:
        return value
    return {name: _named(part, value[int(name) if isinstance(value, tuple) else name]) for name, part in parts.items()}


def _at(obs: Any, path: tuple[str, ...]) -> Tensor:
    return reduce(getitem, path, obs)
