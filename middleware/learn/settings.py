"""The `sil` group of a config. No torch, so that mistakes show at once."""

from engine.config.types import Count, Fraction, NonNegative, Scheduled, Settings


class SilSettings(Settings):
    fixed_on_resume = ("sil.size", "sil.alpha", "sil.preload")

    updates: Count = 4
    batch_size: Count = 256
    size: Count = 100_000
    weight: Scheduled = 1.0
    value_weight: NonNegative = 0.01
    alpha: Fraction = 1.0
    preload: bool | None = None  # data.source; by default, unless that is a reward model's demonstrations
