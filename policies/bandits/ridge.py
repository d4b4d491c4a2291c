"""Ridge regression from a bandit's observations to each action's reward, with its uncertainty."""

from typing import Any, Self

import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from engine.data.transfers import device_of, to_device
from engine.devices import widest_float
from engine.envs.masks import MASK
from engine.errors import NonFiniteError
from policies.networks.flattening import FlatEncoder

ITEM = "item"


def has_items(space: Space) -> bool:
    return isinstance(space, spaces.Dict) and ITEM in space.spaces


def context_space(space: Space) -> Space | None:
    """The observations without their items and mask; None if nothing is left."""
    if not isinstance(space, spaces.Dict):
        return space
    parts = {name: part for name, part in space.spaces.items() if name not in (ITEM, MASK)}
    return spaces.Dict(parts) if parts else None


class RidgeModels(nn.Module):
    """One model for each arm, or one that all items share. Everything is float64, on the host if need be.

    `gram` is B = ridge * I + sum(x x'), and `moment` is b = sum(r x). `whitener` is W, with W'W the inverse of B. It
    is worked out from B again at each update, so no error builds up in it.
    """

    gram: Tensor
    moment: Tensor
    whitener: Tensor

    def __init__(self, observation_space: Any, arms: int, ridge: float, cross_features: bool) -> None:
        super().__init__()
        self.arms, self.shared = arms, has_items(observation_space)
        context = context_space(observation_space) if cross_features else None
        self.encoder = None if context is None else FlatEncoder(context)
        size = 0 if self.encoder is None else self.encoder.size
        size = observation_space[ITEM].shape[1] * (1 + size) if self.shared else size or 1
        identity = torch.eye(size, dtype=torch.float64).repeat(1 if self.shared else arms, 1, 1)
        self.register_buffer("gram", identity * ridge)
        self.register_buffer("moment", identity.new_zeros(identity.shape[:2]))
        self.register_buffer("whitener", identity / ridge**0.5)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """It does not move to a device that has no float64."""
        device = torch.empty(0).to(*args, **kwargs).device
        return super().to(*args, **kwargs) if widest_float(device) is torch.float64 else self

    def here(self, columns: Any) -> Any:
        """These tensors, where the model is."""
        return to_device(columns, self.gram.device) if device_of(columns) and self.gram.is_cpu else columns

    def forward(self, obs: Any) -> Tensor:
        return self.estimate(self.features(self.here(obs)))[0]

    def features(self, obs: Any) -> Tensor:
        """[B, actions, size]. An item's are its own, then their products with each feature of the context."""
        context = None if self.encoder is None else self.encoder(obs).double()
        if not self.shared:
            context = self.gram.new_ones(obs[MASK].shape[0], 1) if context is None else context
            return context[:, None].expand(-1, self.arms, -1)
        items = obs[ITEM].double()
        if context is None:
            return items
        return torch.cat([items, (items[..., None] * context[:, None, None]).flatten(2)], dim=2)

    def estimate(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Each action's mean, theta'x, as [B, actions]; and Wx, whose length is the deviation of that."""
        whitened = torch.einsum("aij,baj->bai", self.whitener, features)
        return (whitened * torch.einsum("aij,aj->ai", self.whitener, self.moment)).sum(2), whitened

    def add(self, actions: Tensor, features: Tensor, rewards: Tensor) -> None:
        """Count the [B, size] features of the actions that were taken, which are numbered from 0."""
        models = torch.zeros_like(actions) if self.shared else actions
        for model in models.unique().tolist():
            rows, paid = features[models == model], rewards[models == model].double()
            gram, moment = self.gram[model] + rows.T @ rows, self.moment[model] + rows.T @ paid
            factor, failed = torch.linalg.cholesky_ex(gram)
            if failed or not moment.isfinite().all():
                raise NonFiniteError(
                    f"Features as large as {rows.abs().max():.3g}, with rewards as large as {paid.abs().max():.3g}, "
                    "are too much for the bandit's sums. Scale them to about 1, or raise its ridge."
                )
            identity = torch.eye(len(gram), dtype=gram.dtype, device=gram.device)
            self.gram[model], self.moment[model] = gram, moment
            self.whitener[model] = torch.linalg.solve_triangular(factor, identity, upper=False)
