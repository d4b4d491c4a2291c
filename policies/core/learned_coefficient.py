"""A coefficient that an update tunes by gradient, such as an entropy bonus's temperature."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from engine.errors import ConfigError
from policies.core.built import BuiltPolicy
from policies.core.hooks import LossFunction, Phase

LOG_SCALE = "_log_scale"  # the end of its weight's name


@dataclass(frozen=True)
class LearnedCoefficient:
    """The number `policy.learn.NAME`, times a learned factor that starts at 1.

    The factor is in the policy's model, and so is saved and sent with the weights. This object holds only the name.
    """

    name: str

    def add_to(self, policy: BuiltPolicy) -> None:
        """A `before_loss_init` hook."""
        if not hasattr(policy.coefs, self.name):
            raise ConfigError(f"{type(policy).__name__} has no number policy.learn.{self.name} to start from. Add it.")
        policy.model.register_parameter(self.name + LOG_SCALE, nn.Parameter(torch.zeros((), device=policy.device)))

    def value(self, policy: BuiltPolicy) -> Tensor:
        """It carries no gradient. If no phase tunes it, it is the setting itself."""
        setting = getattr(policy.coefs, self.name)
        return setting * self.log_scale(policy).detach().exp() if self.name in policy.optimizers else setting

    def log_scale(self, policy: BuiltPolicy) -> Tensor:
        """The logarithm of the factor, which is what its loss trains."""
        if (found := getattr(policy.model, self.name + LOG_SCALE, None)) is None:
            raise ConfigError(f"{type(policy).__name__} has no learned {self.name}. Call add_to in before_loss_init.")
        return found

    def phase(
        self, policy: BuiltPolicy, loss_fn: LossFunction, learning_rate: str = "learning_rate", every: int = 1
    ) -> Phase:
        return Phase(self.name, loss_fn, [self.log_scale(policy)], learning_rate=learning_rate, every=every)
