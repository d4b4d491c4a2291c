"""MAML and MB-MPO."""

from typing import ClassVar, Self

from pydantic import model_validator

from engine.config.types import Count, Natural, NonNegative, Positive, Scheduled, Settings
from policies.core.settings import LearnSettings, PolicySettings, TrainsOn
from policies.on_policy.settings import KLPenaltySettings


class MetaLearnSettings(KLPenaltySettings, LearnSettings):
    takes_memory: ClassVar = {("policy.learn.inner_steps",): "module"}

    batch_size: ClassVar[None] = None  # not a setting: each update takes every task whole

    learning_rate: Scheduled = 1e-3
    epochs: Count = 5
    inner_learning_rate: NonNegative = 0.1
    inner_steps: Count = 1
    clip_range: Scheduled | None = 0.3
    kl_weight: NonNegative = 5e-4  # never null, which beside a target would mean PPO's far larger one
    kl_target: Positive | None = 0.01
    entropy_weight: Scheduled = 0.0
    standardize_advantages: bool = True


class MetaSettings(PolicySettings):
    trains_on: ClassVar[TrainsOn] = "episodes"
    refuses_batch_norm: ClassVar[str | None] = "the running statistics would not adapt to a task with the weights"

    @model_validator(mode="after")
    def _rewards_keep_their_scale(self) -> Self:
        if self.normalize.rewards:
            raise ValueError(
                "normalize.rewards would change their scale between adapting and learning. "
                "Unset it: policy.learn.standardize_advantages does that work"
            )
        return self


class TaskCollectSettings(Settings):
    tasks: Count = 20
    episodes: Count = 10  # in each round of a task


class MAMLSettings(MetaSettings):
    class Collect(TaskCollectSettings):
        pass

    class Learn(MetaLearnSettings):
        pass

    free_on_resume = ("policy.collect.tasks",)

    collect: TaskCollectSettings = TaskCollectSettings()
    learn: MetaLearnSettings = MetaLearnSettings()

    def updates_per_step(self, num_envs: int) -> float:
        return 0.0  # next to none, and how few depends on the episodes' length


class MBMPOSettings(MetaSettings):
    class Collect(Settings):
        steps_per_env: Count = 200

    class Learn(MetaLearnSettings):
        epochs: Count = 8
        inner_learning_rate: NonNegative = 1e-3
        clip_range: Scheduled | None = 0.5
        updates_per_step: Positive = 0.05  # meta-iterations, each of `epochs` updates
        warmup_steps: Natural = 0

    collect: Collect = Collect()
    learn: Learn = Learn()

    def updates_per_step(self, num_envs: int) -> float:
        return self.learn.updates_per_step * self.learn.epochs
