"""BC and MARWIL."""

from typing import ClassVar

from engine.config.types import Count, Fraction, NonNegative, Positive, Scheduled, Settings
from policies.core.settings import Algorithms, DatasetSettings, LearnSettings, LearnsFrom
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


BUILT_IN: Algorithms = {"bc": ("BCPolicy", BCSettings), "marwil": ("MARWILPolicy", MARWILSettings)}
