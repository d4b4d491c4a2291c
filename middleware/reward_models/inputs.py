"""What a reward model's networks read, for any space."""

from collections.abc import Mapping, Sequence
from functools import reduce
from operator import getitem
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn

from engine.data.batch import to_tensors
from engine.data.columns import Columns, merge_axes
from engine.data.moments import moments_of
from engine.data.transfers import device_of, opened, to_device, to_host
from engine.envs.spaces import leaf_spaces, parts_of
from engine.envs.tensor.spaces import EnvActions
from middleware.reward_models.scales import Scale
from middleware.reward_models.streams import flags_of
from policies.networks.encoders import encoder_and_sizes
from policies.networks.flattening import FlatEncoder
from policies.networks.images import is_image
from policies.networks.models import MLP
from policies.networks.settings import ModelSettings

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

    _spares_constants = False

    def __init__(
        self, observation_space: Space, device: torch.device, action_space: Space | None = None, clip: float = 5.0
    ) -> None:
        parts, self._device = dict(leaf_spaces(observation_space)), device
        self.images = {path: space for path, space in parts.items() if is_image(space)}
        self._others = {path: FlatEncoder(space).to(device) for path, space in parts.items() if path not in self.images}
        self._actions = None if action_space is None else ActionFeatures(action_space, device)
        self.size = sum(each.size for each in (*self._others.values(), self._actions) if each is not None)
        self.moments, self._clip = Scale((self.size,), device, self._spares_constants), clip

    def __call__(self, obs: Any, action: Any = None) -> Columns:
        standard = (self._vector(obs, action) - self.moments.centre) / self.moments.spread
        vector = standard.clamp(-self._clip, self._clip).float()
        return Columns({f"image{index}": _at(obs, path) for index, path in enumerate(self.images)}, vector=vector)

    def count_fragment(self, fragment: Columns) -> Columns:
        """Count each valid `next_obs`. Returns the `flags_of` the fragment, which cross in the same copy."""
        vector = self._vector(to_tensors(merge_axes(fragment["next_obs"])), None)
        moments = moments_of(vector, fragment["valid"].reshape(-1))
        flags = flags_of(fragment)
        if device_of(moments) is not None:
            flags, moments = to_host(Columns(flags=flags, moments=moments)).values()
        self.moments.merge(moments)
        return opened(flags)

    def _vector(self, obs: Any, action: Any) -> Tensor:
        blocks = [encoder(_at(obs, path)) for path, encoder in self._others.items()]
        if self._actions is not None:
            blocks.append(self._actions(action))
        if not blocks:
            return torch.zeros(len(_at(obs, next(iter(self.images)))), 0, device=self._device)
        return blocks[0] if len(blocks) == 1 else torch.cat(blocks, dim=1)


class RowInputs(Inputs):
    """A row's `obs` and `action`; or with no `action_space` its `next_obs`, which is what the action led to.

    The scale is that of the demonstrations. A number that never varies in them keeps its own.
    """

    _spares_constants = True

    def of(self, rows: Mapping[str, Any]) -> Columns:
        return self(*self._read(rows))

    def count_rows(self, rows: Mapping[str, Any]) -> None:
        self.moments.update(self._vector(*self._read(rows)))

    def _read(self, rows: Mapping[str, Any]) -> tuple[Any, Any]:
        given = to_tensors(rows)
        read = {"obs": given["next_obs"]} if self._actions is None else {key: given[key] for key in ("obs", "action")}
        read = to_device(read, self._device)
        return read["obs"], read.get("action")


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
