"""SAC and PPO with gSDE."""

from engine.config.types import Count, Positive
from policies.continuous.settings import SACSettings
from policies.on_policy.settings import PPOSettings


class SACGSDESettings(SACSettings):
    class Model(SACSettings.Model):
        initial_std: Positive = 0.05  # of each weight of the noise

    free_on_resume = (*SACSettings.free_on_resume, "policy.noise_period")

    noise_period: Count = 16
    model: Model = Model()


class PPOGSDESettings(PPOSettings):
    class Model(PPOSettings.Model):
        initial_std: Positive = 0.15

    noise_period: Count = 16
    model: Model = Model()
