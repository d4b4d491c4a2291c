"""The `her` and `sil` groups of a config. No torch, so that mistakes show at once."""

from typing import Literal

from engine.config.types import Count, Fraction, Natural, NonNegative, Number, Scheduled, Settings


class HerSettings(Settings):
    strategy: Literal["future", "final", "episode"] = "future"
    copies: Natural = 4
    episode_size: Count | None = None
    terminal_reward: Number | None = None


class SilSettings(Settings):
    updates: Count = 4
    batch_size: Count = 256
    size: Count = 100_000
    weight: Scheduled = 1.0
    value_weight: NonNegative = 0.01
    alpha: Fraction = 1.0
    preload: bool | None = None  # data.source; by default, unless that is a reward model's demonstrations
