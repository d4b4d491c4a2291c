"""A user's encoder: building it, and trying it on a few observations to learn its size."""

from copy import deepcopy
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn

from engine.config.parts import Part
from engine.data.batch import to_tensors
from engine.data.columns import leaves, select
from engine.envs.spaces import SpaceReader
from engine.errors import ConfigError, TreadleError
from engine.seeding import global_generators_put_back
from policies.networks.flattening import Encoder, single_precision
from policies.networks.layers import evaluating
from policies.networks.run_config import offered
from policies.networks.settings import ENCODERS

KEY = "policy.model.encoder"
_TRIAL_ROWS = 3


class OwnEncoder(Encoder):
    """Holds the user's `module`, whose own attributes may include another `size`."""

    def __init__(self, part: Part, observation_space: Space, action_space: Space | None) -> None:
        super().__init__()
        self._name = part.type.rpartition(":")[2].rstrip("'")
        self.module = self._built(part, observation_space, action_space)
        self.size = self._size_by_trial(_samples(observation_space))

    def forward(self, obs: Any) -> Tensor:
        return self.module(obs)

    def _built(self, part: Part, observation_space: Space, action_space: Space | None) -> nn.Module:
        try:
            config = offered() if "cfg" in ENCODERS.keywords(ENCODERS.find(part.type, KEY), KEY).parameters else {}
            module = ENCODERS.build(part, KEY, observation_space=observation_space, action_space=action_space, **config)
        except TreadleError:
            raise
        except Exception as error:
            raise ConfigError(
                f"{KEY}: {self._name} cannot be built for {observation_space}: {error!r}. Mend it, or its kwargs."
            ) from error
        if not isinstance(module, nn.Module):
            raise ConfigError(f"{KEY}: {self._name} gave a {type(module).__name__}. Make it a torch.nn.Module.")
        return module

    @torch.no_grad()
    def _size_by_trial(self, obs: Any) -> int:
        """It leaves the buffers and the random streams as they were."""
        with evaluating(self.module.modules()):
            if any(map(nn.parameter.is_lazy, [*self.module.parameters(), *self.module.buffers()])):
                self._width(obs, _TRIAL_ROWS)  # this draws their first weights, so the stream does move on
            buffers = {name: buffer.clone() for name, buffer in self.module.named_buffers()}
            with global_generators_put_back():
                widths = [self._width(obs, rows) for rows in (_TRIAL_ROWS, 1)]
            for name, buffer in buffers.items():
                self.module.get_buffer(name).copy_(buffer)
        if widths[0] != widths[1]:
            raise ConfigError(
                f"{KEY}: {self._name} gave {widths[0]} features for each of {_TRIAL_ROWS} observations, and "
                f"{widths[1]} for one. Have it encode each row by itself."
            )
        return widths[0]

    def _width(self, samples: Any, rows: int) -> int:
        obs = select(samples, slice(rows))
        try:
            features = self.module(obs)
        except Exception as error:
            raise ConfigError(
                f"{KEY}: {self._name} fails on a batch of observations ({_described(obs)}): {error!r}. "
                "Mend its forward(obs). Categories come as integers, and pixels as uint8."
            ) from error
        if not isinstance(features, Tensor):
            raise ConfigError(f"{KEY}: {self._name} gave a {type(features).__name__}. Have it return one tensor.")
        if features.ndim != 2 or len(features) != rows or not features.numel():
            raise ConfigError(
                f"{KEY}: {self._name} gave {list(features.shape)} for a batch of {rows}, and should give "
                f"[{rows}, features]. Keep the batch axis, and flatten the others, as .flatten(1) does."
            )
        if features.dtype is not torch.float32:
            raise ConfigError(f"{KEY}: {self._name} gave {features.dtype}, and should give float32. Add .float().")
        return features.shape[1]


def _samples(space: Space) -> Any:
    """A batch as a network gets one. The space's own generator is left alone."""
    space, reader = deepcopy(space), SpaceReader(space)
    space.seed(0)
    return single_precision(to_tensors(reader.joined([space.sample() for _ in range(_TRIAL_ROWS)])))


def _described(obs: Any) -> str:
    parts = [f"{'.'.join(path)} {list(column.shape)} of {column.dtype}".lstrip() for path, column in leaves(obs)]
    return f"a dict with {', '.join(parts)}" if isinstance(obs, dict) else parts[0]
