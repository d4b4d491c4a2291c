"""The `sil` group of a config. No torch, so that mistakes show at once."""

from collections.abc import Mapping
from typing import Any, ClassVar

from engine.config.schema import setting
from engine.config.types import Count, Fraction, NonNegative, Scheduled
from engine.errors import ConfigError
from middleware.enhancers import EnhancerSettings
from middleware.reward_models.settings import models_in
from policies.core.settings import TrainsOn


class SilSettings(EnhancerSettings):
    takes_memory: ClassVar = {("sil.size",): "stored row"}
    key, algorithms = "sil", ("a2c", "ppo")
    read_by = ("self_imitation_trainer", None)
    stages: ClassVar = {"self_imitation_trainer": {"type": "sil", "after": "trainer"}}
    fixed_on_resume = ("sil.size", "sil.alpha", "sil.preload")

    updates: Count = 4
    batch_size: Count = 256
    size: Count = 100_000
    weight: Scheduled = 1.0
    value_weight: NonNegative = 0.01
    alpha: Fraction = 1.0
    preload: bool | None = None  # data.source; by default, unless that is a reward model's demonstrations

    def check_with(self, config: Mapping[str, Any], trains_on: TrainsOn) -> None:
        super().check_with(config, trains_on)
        has_data = setting(config, "data.source", None) is not None
        if self.preload and not has_data:
            raise ConfigError("sil.preload needs episodes. Set data.source, or unset it.")
        # A demonstration's recorded rewards are not on the scale of a model that learns from it.
        if self.preload is None and has_data and not any(model.needs_data for model in models_in(config).values()):
            self.preload = True

    @property
    def reads_data(self) -> bool:
        return bool(self.preload)
