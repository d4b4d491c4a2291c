"""SimpleQ and DQN."""

from typing import Literal

from engine.config.types import (
    Positive,
    ScheduledFraction,
    Settings,
)
from policies.settings.base import Algorithms, ModelSettings, ReplayPolicySettings


class SimpleQSettings(ReplayPolicySettings):
    class Model(ModelSettings):
        activation: Literal["tanh", "relu"] = "relu"

    class Explore(Settings):
        epsilon: ScheduledFraction = ((0, 1.0), (10_000, 0.02))

    model: Model = Model()
    explore: Explore = Explore()
    epsilon_ladder: Positive | None = None


class DQNSettings(SimpleQSettings):
    double: bool = True
    dueling: bool = True


BUILT_IN: Algorithms = {
    "simple-q": ("SimpleQPolicy", SimpleQSettings),
    "dqn": ("DQNPolicy", DQNSettings),
}
