"""The `env` group of a config."""

from typing import Any, Literal

from engine.config.types import Count, Settings


class EnvSettings(Settings):
    type: Literal["gymnasium"] = "gymnasium"
    id: str = "CartPole-v1"
    num_envs: Count = 1
    subprocess: bool = False
    kwargs: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies defaults)
