"""The running statistics by which a policy normalises observations and rewards."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import reduce
from operator import getitem
from typing import Any
from urllib.parse import quote

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from engine.data.columns import Columns
from engine.data.moments import deviation_of, merged_moments, moments_of
from engine.data.transfers import Parcel, to_device
from engine.envs.masks import MASK
from engine.envs.spaces import leaf_spaces, parts_of
from engine.errors import ConfigError, TreadleError
from policies.core.settings import NormalizeSettings
from policies.networks.flattening import holds_pixels

Path = tuple[str, ...]

_CLIP = 10.0  # standard deviations
_RETURNS = ("returns",)
_OBSERVATION_COLUMNS = ("obs", "next_obs")
_REWARD_COLUMNS = ("reward", "bonus", "nstep_reward")


class Normalizer:
    """Batches and replay hold raw values, and the policy passes them through this on the way to its hooks.

    `statistics` are among the policy's weights. They are on the host in float64, and a device has a copy. Both are
    changed in place, so that traced code sees them. New data reaches them only through the `count_` methods, which
    `normalizer_updater` calls.
    """

    def __init__(
        self,
        settings: NormalizeSettings,
        space: Space,
        device: torch.device,
        lock: AbstractContextManager[Any],
        shares_trunk: bool = False,
    ) -> None:
        self._chose_to_scale = settings.rewards == "auto" and shares_trunk
        self.scales_rewards, self._lock = settings.rewards is True or self._chose_to_scale, lock
        self.is_optional = self._chose_to_scale and not settings.observations  # no setting insists on it
        boxes = {
            ("obs", *path): leaf.shape
            for path, leaf in leaf_spaces(space)
            if settings.observations and isinstance(leaf, spaces.Box) and not holds_pixels(leaf) and path != (MASK,)
        }
        if settings.observations is True and not boxes:
            raise ConfigError(
                f"policy.normalize.observations has no effect on {space}: categories, masks and pixels are not "
                "normalised. Unset it."
            )
        self._paths = list(boxes)
        self.input_space = self._standardized_space(space, ("obs",)) if boxes else space
        self.statistics: dict[str, Tensor] = {}
        for path, shape in (boxes | ({_RETURNS: ()} if self.scales_rewards else {})).items():
            self.statistics.update(_uncounted(path, shape))
        self._device, self._in_use, self._parcel = device, self.statistics, None
        if device.type != "cpu" and self.statistics:
            self._parcel = Parcel(self._by_path(), device)
            self._in_use = {name: tensor for (name,), tensor in self._parcel.send(self._by_path()).items()}

    def get_statistics(self) -> dict[str, Tensor]:
        with self._lock:
            return {name: tensor.clone() for name, tensor in self.statistics.items()}

    def set_statistics(self, weights: Mapping[str, Tensor]) -> None:
        with self._lock:
            for name, tensor in self.statistics.items():
                tensor.copy_(weights[name])
            self._update_device()

    def without_unused(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Statistics that no setting asked for are among the weights only once they have counted something."""
        if self._is_unused():
            return {name: each for name, each in weights.items() if name not in _names(_RETURNS)}
        return weights

    def completed(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """The inverse of `without_unused`."""
        return {**_uncounted(_RETURNS, ()), **weights} if self._chose_to_scale else weights

    def keep_raw_rewards(self) -> None:
        """For a run that goes on: under `auto`, a critic that has been trained on raw rewards keeps them."""
        if self._is_unused():
            self.scales_rewards = False

    def boxes_of(self, obs: Any) -> dict[Path, Any]:
        """The parts of these observations that are normalised."""
        return {path: reduce(getitem, path[1:], obs) for path in self._paths}

    def count_observations(self, boxes: Mapping[Path, np.ndarray]) -> None:
        self.count_moments({path: moments_of(rows) for path, rows in boxes.items()})

    def count_returns(self, returns: np.ndarray) -> None:
        self.count_moments({_RETURNS: moments_of(returns)})

    def count_moments(self, moments: Mapping[Path, Columns]) -> None:
        """Count the rows that these are the `moments_of`, by the paths that `boxes_of` gives."""
        with self._lock:
            for path, more in moments.items():
                count, mean, variance = arrays = [self.statistics[name].numpy() for name in _names(path)]
                for array, value in zip(arrays, merged_moments(int(count), mean, variance, more), strict=True):
                    array[...] = value
            if moments:
                self._update_device()

    def normalized(self, raw: Mapping[str, Any]) -> Columns:
        """These columns of tensors, with observations standardised and rewards scaled. `raw` is left as it is."""
        columns = Columns(raw)
        for name in _OBSERVATION_COLUMNS:
            if name in raw:
                columns[name] = self._standardized(raw[name], ("obs",))
        columns.update({name: raw[name] / self.reward_scale() for name in self._rewards_in(raw)})
        return columns

    def raw_again(self, columns: Columns, normalized: Columns, raw: Columns) -> Columns:
        """Undo `normalized` in what a postprocessor made of its result, since an update will do it again."""
        columns = Columns(columns)
        for name in _OBSERVATION_COLUMNS:
            if self._paths and name in raw:
                if columns[name] is not normalized[name]:
                    raise TreadleError(
                        f"postprocess_fn replaces {name}, which policy.normalize.observations must keep raw. "
                        "Give the new column another name."
                    )
                columns[name] = raw[name]
        columns.update({name: columns[name] * self.reward_scale() for name in self._rewards_in(columns)})
        return columns

    @contextmanager
    def using(self, weights: Mapping[str, Tensor]) -> Iterator[None]:
        """Let any statistics among `weights` stand in for these."""
        own = self._in_use
        self._in_use = {**own, **to_device({name: weights[name] for name in own if name in weights}, self._device)}
        try:
            yield
        finally:
            self._in_use = own

    def _is_unused(self) -> bool:
        """Whether auto chose to scale rewards, and no return has been counted."""
        return self._chose_to_scale and not self.statistics[_names(_RETURNS)[0]]

    def _standardized(self, obs: Any, path: Path) -> Any:
        if isinstance(obs, dict):
            return Columns({name: self._standardized(part, (*path, name)) for name, part in obs.items()})
        if path not in self._paths:
            return obs
        _, mean, variance = self._moments(path)
        return ((obs.to(mean.dtype) - mean) / deviation_of(variance)).clamp(-_CLIP, _CLIP).float()

    def _standardized_space(self, space: Space, path: Path) -> Space:
        if (parts := parts_of(space)) is None:
            return spaces.Box(-_CLIP, _CLIP, space.shape) if path in self._paths else space
        named = [(name, self._standardized_space(part, (*path, name))) for name, part in parts.items()]
        return spaces.Dict(named) if isinstance(space, spaces.Dict) else spaces.Tuple(part for _, part in named)

    def _rewards_in(self, columns: Mapping[str, Any]) -> list[str]:
        return [name for name in _REWARD_COLUMNS if self.scales_rewards and name in columns]

    def reward_scale(self) -> Tensor:
        """The returns' root mean square. Their deviation would be near 0, and blow rewards up, if they hardly vary."""
        _, mean, variance = self._moments(_RETURNS)
        square = variance + mean * mean
        if self._chose_to_scale:  # to enlarge small rewards would bring about the fault that auto is there to prevent
            return square.clamp(min=1).sqrt().float()
        return torch.where(square > 0, square, 1).sqrt().float()

    def _moments(self, path: Path) -> list[Tensor]:
        return [self._in_use[name] for name in _names(path)]

    def _update_device(self) -> None:
        if self._parcel is not None:
            self._parcel.send(self._by_path())

    def _by_path(self) -> dict[Path, Tensor]:
        return {(name,): tensor for name, tensor in self.statistics.items()}


def shares_trunk(model: nn.Module, recurrent: bool) -> bool:
    """Whether the critic's loss, which grows with the square of the rewards, trains the actor's features too."""
    return hasattr(model, "forward_with_value") or (recurrent and hasattr(model, "value"))


def _uncounted(path: Path, shape: tuple[int, ...]) -> dict[str, Tensor]:
    start = torch.zeros((), dtype=torch.int64), torch.zeros(shape).double(), torch.ones(shape).double()
    return dict(zip(_names(path), start, strict=True))


def _names(path: Path) -> list[str]:
    """With slashes, which the names of a module's weights do not have."""
    keys = [quote(key, safe="") for key in path]
    return ["/".join(("normalizer", *keys, name)) for name in ("count", "mean", "variance")]
