"""The `her` group of a config. No torch, so that mistakes show at once."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from engine.config.schema import setting
from engine.config.types import Count, Natural, Number
from engine.errors import ConfigError
from middleware.enhancers import EnhancerSettings
from policies.core.settings import TrainsOn


class HerSettings(EnhancerSettings):
    takes_memory: ClassVar = {("policy.learn.batch_size", "her.info_bytes"): "byte"}
    key, read_by = "her", ("her_data_enhancer", "RELABELLED")
    stages: ClassVar = {"her_data_enhancer": {"type": "her", "replace": "replay_sampler"}}
    fixed_on_resume = ("her.info_bytes",)

    strategy: Literal["future", "final", "episode"] = "future"
    copies: Natural = 4
    episode_size: Count | None = None
    terminal_reward: Number | None = None
    info_bytes: Natural = 512  # in each row of replay, if the environment's goal functions read `info`

    def check_with(self, config: Mapping[str, Any], trains_on: TrainsOn) -> None:
        kind = setting(config, "policy.type")
        if trains_on == "dataset":
            raise ConfigError(
                f"her would have no effect: {kind} trains on the whole of data.source, and collects nothing. "
                "Leave that unset."
            )
        if trains_on != "replay":
            raise ConfigError(f"her: {kind} trains on fresh data and has no replay. Unset it, or use dqn.")
