"""BC, MARWIL, TD3+BC and IQL."""

from typing import Annotated, ClassVar

from pydantic import Field

from engine.config.types import Count, Fraction, NonNegative, Positive, Scheduled, Settings
from policies.continuous.settings import CriticCountSettings, CriticLearnSettings, CriticModelSettings
from policies.core.settings import (
    DatasetLearnSettings,
    DatasetSettings,
    LearnSettings,
    LearnsFrom,
    NormalizeSettings,
    OfflineSettings,
)
from policies.networks.settings import ValueModelSettings


class BCSettings(DatasetSettings):
    class Normalize(Settings):
        rewards: ClassVar[bool] = False

        observations: bool = False

    class Learn(LearnSettings):
        learning_rate: Scheduled = 1e-3
        batch_size: Count = 256

    learns_from: ClassVar[LearnsFrom] = "actions"
    discount_factor: ClassVar[float] = 0.0  # type: ignore[misc]

    normalize: Normalize = Normalize()  # type: ignore[assignment]
    learn: Learn = Learn()


class MARWILSettings(DatasetSettings):
    class Model(ValueModelSettings):
        memory: ClassVar[str] = "none"  # not a setting: rows are drawn one by one

    class Learn(BCSettings.Learn):
        learning_rate: Scheduled = 1e-4
        beta: Scheduled = 1.0
        weight_cap: Positive = 20.0
        value_weight: Scheduled = 0.5
        advantage_square: NonNegative = 0.0  # where its running mean starts; 0 is at the first batch's
        advantage_square_rate: Fraction = 0.01

    learns_from: ClassVar[LearnsFrom] = "returns"

    model: Model = Model()
    learn: Learn = Learn()


class TD3BCSettings(CriticCountSettings, OfflineSettings):
    class Model(CriticModelSettings):
        pass

    class Learn(CriticLearnSettings, DatasetLearnSettings):
        learning_rate: Scheduled = 3e-4
        actor_period: Count = 2
        target_period: Count = 2
        target_noise: Scheduled = 0.2
        target_noise_clip: Positive = 0.5
        alpha: Scheduled = 2.5

    twin: bool = True
    normalize: NormalizeSettings = NormalizeSettings(observations="auto")
    model: Model = Model()
    learn: Learn = Learn()


class IQLSettings(CriticCountSettings, OfflineSettings):
    class Model(CriticModelSettings):
        pass

    class Learn(CriticLearnSettings, DatasetLearnSettings):
        learning_rate: Scheduled = 3e-4
        expectile: Annotated[Fraction, Field(gt=0, lt=1)] = 0.7
        beta: Scheduled = 3.0
        weight_cap: Positive = 100.0

    twin: bool = True
    model: Model = Model()
    learn: Learn = Learn()
