"""The `her` group of a config. No torch, so that mistakes show at once."""

from typing import Literal

from engine.config.types import Count, Natural, Number, Settings


class HerSettings(Settings):
    fixed_on_resume = ("her.info_bytes",)

    strategy: Literal["future", "final", "episode"] = "future"
    copies: Natural = 4
    episode_size: Count | None = None
    terminal_reward: Number | None = None
    info_bytes: Natural = 512  # in each row of replay, if the environment's goal functions read `info`
