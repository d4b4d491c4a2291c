"""The `her` and `reward_model` groups of a config. No torch, so that mistakes show at once."""

from collections.abc import Mapping
from typing import Any, Literal

from engine.config.schema import group, setting
from engine.config.types import Count, Fraction, Natural, Number, Positive, Scheduled, Settings
from engine.errors import ConfigError, did_you_mean


class HerSettings(Settings):
    strategy: Literal["future", "final", "episode"] = "future"
    copies: Natural = 4
    episode_size: Count | None = None
    terminal_reward: Number | None = None


class NoRewardModelSettings(Settings):
    type: str | None = "none"


class RewardModelSettings(NoRewardModelSettings):
    weight: Scheduled = 1.0
    mode: Literal["add", "replace"] | None = None


class OwnRewardModelSettings(RewardModelSettings):
    kwargs: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies defaults)


class RndSettings(RewardModelSettings):
    type: str | None = "rnd"
    hidden_sizes: tuple[Count, ...] = (64, 64)
    features: Count = 32
    learning_rate: Positive = 1e-3
    batch_size: Count = 256
    discount_factor: Fraction = 0.99


BUILT_IN: dict[str, type[NoRewardModelSettings]] = {"none": NoRewardModelSettings, "rnd": RndSettings}


def reward_model_settings(cfg: Mapping[str, Any]) -> NoRewardModelSettings:
    """The checked `reward_model` group, whose keys depend on its `type`."""
    kind = str(setting(cfg, "reward_model.type", None) or "none")
    if kind not in BUILT_IN and ":" not in kind:
        raise ConfigError(
            f"reward_model.type: unknown model '{kind}'.{did_you_mean(kind, BUILT_IN)} "
            f"Use {', '.join(BUILT_IN)}, or module:Name for your own."
        )
    return group(cfg, "reward_model", BUILT_IN.get(kind, OwnRewardModelSettings))
