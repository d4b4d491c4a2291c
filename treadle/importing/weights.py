"""From the tensors of a Stable-Baselines3 network to those of Treadle's, which computes the same from them."""

import math
from collections.abc import Mapping
from typing import Literal

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from engine.errors import ConfigError
from policies import BuiltPolicy
from policies.networks.images import Planes
from policies.networks.outputs import centre_and_radius
from treadle.importing.archive import Tensors
from treadle.importing.fitting import Input, Inputs
from treadle.importing.learning import ON_POLICY
from treadle.importing.structure import Network, Structure

_NATURE = {"layers.0": "cnn.0", "layers.1": "cnn.2", "layers.2": "cnn.4", "dense": "linear.0"}

Quantity = Literal["weights", "means", "squares"]  # the last two are an optimiser's, of the weights' gradients


class Conversion:
    """`result` has Treadle's tensors by name, and `read` the names of those that they were made from."""

    def __init__(
        self,
        policy: BuiltPolicy,
        structure: Structure,
        inputs: Inputs,
        tensors: Mapping[str, Tensor],
        quantity: Quantity = "weights",
    ) -> None:
        self._policy, self._structure, self._inputs = policy, structure, inputs
        self._tensors, self._quantity = tensors, quantity
        self.result: Tensors = {}
        self.read: set[str] = set()
        if structure.algorithm in ON_POLICY:
            self._actor_critic()
        elif structure.algorithm == "dqn":
            self._network(structure.actor, "encoder", "body")
        else:
            self._actor_and_critics()

    def _actor_critic(self) -> None:
        actor, (critic,), model = self._structure.actor, self._structure.critics, self._policy.model
        if self._structure.is_gsde:
            head, log_std = self._network(actor, "actor.encoder", "actor.body"), "actor.body.log_std"
            self._network(critic, "value.0", "value.1")
        elif hasattr(model, "trunk"):  # convolutions, and then only the two heads
            head, log_std = self._network(actor, "trunk.encoder", "heads.actor", alone=True), "heads.outputs.log_std"
            self._network(critic, "trunk.encoder", "heads.critic", alone=True)
        else:
            head, log_std = self._network(actor, "encoder", "actor"), "outputs.log_std"
            self._network(critic, "critic_encoder" if hasattr(model, "critic_encoder") else "encoder", "critic")
        weight, bias, space = f"{head}.weight", f"{head}.bias", self._policy.action_space
        if isinstance(space, spaces.MultiBinary):
            self.result |= {name: self._in_pairs(self.result[name]) for name in (weight, bias)}
        elif isinstance(space, spaces.Box):  # Treadle's means are in half ranges from the centre
            centre, radius = (torch.from_numpy(each).float() for each in centre_and_radius(space))
            self.result[weight] = self._scaled(self.result[weight], 1 / radius[:, None])
            self.result[bias] = self._scaled(self._shifted(self.result[bias], -centre), 1 / radius)
            if self._structure.is_gsde:
                self.result[log_std] = self._shifted(self._noise_matrix("log_std"), -radius.log())
            else:
                self.result[log_std] = self._take("log_std")

    def _actor_and_critics(self) -> None:
        head = self._network(self._structure.actor, "actor.encoder", "actor.body")
        for index, critic in enumerate(self._structure.critics):
            self._network(critic, f"critics.{index}.encoder", f"critics.{index}.body")
        if self._structure.algorithm != "sac":
            return
        self.result["temperature_log_scale"] = self._take("log_ent_coef").reshape(())
        if self._structure.is_gsde:
            self.result["actor.body.log_std"] = self._noise_matrix("actor.log_std")
            return
        for kind in ("weight", "bias"):  # one layer gives the means and then the log deviations
            rows = self._take(f"actor.log_std.{kind}")
            if kind == "weight" and len(self._structure.actor.layers) == 1:
                rows = self._on_features(rows, self._structure.actor.extractor)
            self.result[f"{head}.{kind}"] = torch.cat([self.result[f"{head}.{kind}"], rows])

    def _network(self, network: Network, encoder: str, body: str, alone: bool = False) -> str:
        """Returns the name of the output layer. If that is `alone`, it is the body itself."""
        for index, key in enumerate(sorted(self._inputs, key=str)):
            if (cnn := self._cnn(network.extractor, key)) is not None:
                self._convolutions(cnn, encoder if key is None else f"{encoder}.parts.{index}", self._inputs[key])
        names = [body] if alone else [f"{body}.layers.{index}" for index in range(len(network.layers))]
        for name, layer in zip(names, network.layers, strict=True):
            self._copy(layer, name)
        self.result[f"{names[0]}.weight"] = self._on_features(self.result[f"{names[0]}.weight"], network.extractor)
        return names[-1]

    def _cnn(self, extractor: str, key: str | None) -> str | None:
        prefix = extractor if key is None else f"{extractor}extractors.{key}."
        return prefix if f"{prefix}cnn.0.weight" in self._tensors else None

    def _convolutions(self, source: str, name: str, image: Input) -> None:
        planes = Planes(spaces.Box(0, np.inf, image.shape))(torch.arange(image.places.size).view(1, *image.shape))
        if not np.array_equal(planes[0].numpy(), image.places.astype(np.float32)):
            raise ConfigError(f"Treadle would read other axes of {list(image.shape)} as channels than the model does.")
        for own, layer in _NATURE.items():
            self._copy(f"{source}{layer}", f"{name}.{own}")
        first = f"{name}.layers.0.weight"
        self.result[first] = self._scaled(self.result[first], self._pixel_factor(image))

    def _on_features(self, weight: Tensor, extractor: str) -> Tensor:
        """A first dense layer, for features in Treadle's order and on its scale. A critic's actions come after them."""
        columns: dict[str | None, Tensor] = {}
        start = 0
        for key, part in self._inputs.items():
            if (cnn := self._cnn(extractor, key)) is None:
                order, factor = np.argsort(part.places, axis=None), self._pixel_factor(part)
            else:
                order, factor = np.arange(len(self._take(f"{cnn}linear.0.bias"))), 1.0
            columns[key] = self._scaled(weight[:, torch.from_numpy(start + order)], factor)
            start += len(order)
        return torch.cat([*(columns[key] for key in sorted(columns, key=str)), weight[:, start:]], dim=1)

    def _pixel_factor(self, part: Input) -> float:
        """Treadle divides any array of bytes by 255, and Stable-Baselines3 only images."""
        return math.pow(255, part.is_scaled - (part.is_image and self._structure.scales_images))

    def _noise_matrix(self, name: str) -> Tensor:
        """gSDE's log deviations. Without `full_std`, all components of the action have the same."""
        log_std = self._take(name).expand(-1, self._policy.action_scale.size)
        if self._structure.uses_expln and self._quantity == "weights":
            return torch.where(log_std > 0, log_std.clamp(min=0).log1p().log1p(), log_std)
        return log_std

    def _in_pairs(self, rows: Tensor) -> Tensor:
        """A bit's one logit as a logit for 0 and one for 1, whose gradients are opposite."""
        for_zero = rows * {"weights": 0, "means": -1, "squares": 1}[self._quantity]
        return torch.stack([for_zero, rows], dim=1).flatten(0, 1)

    def _scaled(self, tensor: Tensor, factor: Tensor | float) -> Tensor:
        """A weight's gradient shrinks by the factor that the weight grows by."""
        return tensor * factor ** {"weights": 1, "means": -1, "squares": -2}[self._quantity]

    def _shifted(self, tensor: Tensor, offset: Tensor) -> Tensor:
        return tensor + offset if self._quantity == "weights" else tensor

    def _copy(self, layer: str, name: str) -> None:
        self.result |= {f"{name}.{kind}": self._take(f"{layer}.{kind}") for kind in ("weight", "bias")}

    def _take(self, name: str) -> Tensor:
        self.read.add(name)
        return self._tensors[name]
