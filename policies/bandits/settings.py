"""LinUCB and linear Thompson sampling."""

from typing import Any, ClassVar

from engine.config.types import Count, Positive, Scheduled, Settings
from policies.core.settings import CollectSettings, PolicySettings, TrainsOn


class BanditSettings(PolicySettings):
    class Collect(CollectSettings):
        steps_per_env: Count = 1

    class Explore(Settings):
        alpha: Scheduled = 1.0

    class Learn(Settings):
        batch_size: ClassVar[None] = None

    trains_on: ClassVar[TrainsOn] = "fragments"
    weights_assume: ClassVar[tuple[str, ...]] = ("ridge",)
    # Not settings: a bandit has no future and no network, and its sums would not follow moving statistics.
    discount_factor: ClassVar[float] = 0.0  # type: ignore[misc]
    model: ClassVar[Any] = PolicySettings.model_fields["model"].default  # type: ignore[misc]
    normalize: ClassVar[Any] = PolicySettings.model_fields["normalize"].default  # type: ignore[misc]

    ridge: Positive = 1.0
    cross_features: bool = True
    collect: Collect = Collect()
    explore: Explore = Explore()
    learn: Learn = Learn()  # type: ignore[assignment]

    def updates_per_step(self, num_envs: int) -> float:
        return 1 / (self.collect.steps_per_env * num_envs)
