"""A network that learns to match a random one, and so errs on what it has not seen (Burda 2019)."""

from typing import Any

from torch import Tensor, nn

from engine.data.columns import Columns
from middleware.reward_models.inputs import InputNetwork, Inputs


def distillation_networks(inputs: Inputs, settings: Any) -> dict[str, nn.Module]:
    fixed, predictor = (InputNetwork(inputs, [*settings.hidden_sizes, settings.features]) for _ in range(2))
    return {"fixed": fixed.requires_grad_(False), "predictor": predictor}


def distillation_error(networks: nn.ModuleDict, features: Columns) -> Tensor:
    return (networks["predictor"](features) - networks["fixed"](features)).square().sum(1)
