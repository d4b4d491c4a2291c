"""PG, PPO, A2C, A3C, IMPALA and APPO."""

from typing import ClassVar, Literal, Self

from pydantic import model_validator

from engine.config.types import (
    Count,
    Fraction,
    NonNegative,
    Positive,
    Scheduled,
    Settings,
)
from policies.core.settings import (
    ActorCriticNormalizeSettings,
    CollectSettings,
    LearnSettings,
    OnPolicyLearnSettings,
    OnPolicySettings,
    PolicySettings,
    TrainsOn,
)
from policies.networks.settings import ActorCriticModelSettings


class KLPenaltySettings(Settings):
    kl_weight: NonNegative | None = None
    kl_target: Positive | None = None

    @model_validator(mode="after")
    def _kl_weight_can_adapt(self) -> Self:
        if self.kl_target is not None and self.kl_weight == 0:
            raise ValueError("kl_target scales kl_weight, which therefore cannot start at 0")
        if self.kl_target is not None and self.kl_weight is None:
            self.kl_weight = 0.2
        return self


class PGSettings(OnPolicySettings):
    class Collect(CollectSettings):
        steps_per_env: Count = 1000

    class Learn(OnPolicyLearnSettings):
        mean_baseline: bool = True
        entropy_weight: Scheduled = 0.0

    trains_on: ClassVar[TrainsOn] = "episodes"

    collect: Collect = Collect()
    learn: Learn = Learn()


class PPOSettings(OnPolicySettings):
    class Model(ActorCriticModelSettings):
        pass

    class Collect(CollectSettings):
        steps_per_env: Count = 2048

    class Learn(KLPenaltySettings, OnPolicyLearnSettings):
        newer_keys: ClassVar[tuple[str, ...]] = ("target_kl",)

        learning_rate: Scheduled = 3e-4
        adam_epsilon: Positive = 1e-5
        grad_clip: Positive | None = 0.5
        batch_size: Count | None = 64
        epochs: Count = 10
        clip_range: Scheduled | None = 0.2
        value_weight: Scheduled = 0.5
        value_clip: Positive | None = None
        entropy_weight: Scheduled = 0.0
        standardize_advantages: bool = True
        sequence_length: Count = 16
        target_kl: Positive | None = None

    class BonusHead(Settings):
        discount_factor: Fraction = 0.99
        env_weight: NonNegative = 2.0
        bonus_weight: NonNegative = 1.0

    gae_lambda: Fraction = 0.95
    bonus_head: BonusHead | None = None
    model: ActorCriticModelSettings = ActorCriticModelSettings()
    normalize: ActorCriticNormalizeSettings = ActorCriticNormalizeSettings()
    collect: Collect = Collect()
    learn: Learn = Learn()


class ActorCriticLearnSettings(LearnSettings):
    grad_clip: Positive | None = 40.0
    value_weight: Scheduled = 0.5
    entropy_weight: Scheduled = 0.01


class A2CSettings(OnPolicySettings):
    class Model(ActorCriticModelSettings):
        pass

    class Collect(CollectSettings):
        steps_per_env: Count = 20

    class Learn(ActorCriticLearnSettings, OnPolicyLearnSettings):
        learning_rate: Scheduled = 7e-4

    gae_lambda: Fraction = 1.0
    model: ActorCriticModelSettings = ActorCriticModelSettings()
    normalize: ActorCriticNormalizeSettings = ActorCriticNormalizeSettings()
    collect: Collect = Collect()
    learn: Learn = Learn()


class A3CSettings(PolicySettings):
    class Model(ActorCriticModelSettings):
        pass

    class Collect(A2CSettings.Collect):
        pass

    class Learn(ActorCriticLearnSettings):
        batch_size: ClassVar[None] = None  # not a setting: each rollout gives one gradient

        learning_rate: Scheduled = 1e-4

    trains_on: ClassVar[TrainsOn] = "fragments"
    refuses_batch_norm: ClassVar[str | None] = "the collectors share gradients, and not running statistics"

    gae_lambda: Fraction = 1.0
    model: ActorCriticModelSettings = ActorCriticModelSettings()
    normalize: ActorCriticNormalizeSettings = ActorCriticNormalizeSettings()
    collect: A2CSettings.Collect = A2CSettings.Collect()
    learn: Learn = Learn()

    def updates_per_step(self, num_envs: int) -> float:
        return 1 / (self.collect.steps_per_env * num_envs)


class IMPALASettings(OnPolicySettings):
    class Model(ActorCriticModelSettings):
        pass

    free_on_resume = ("policy.vtrace.*",)

    class Collect(CollectSettings):
        steps_per_env: Count = 50

    class Learn(ActorCriticLearnSettings, OnPolicyLearnSettings):
        learning_rate: Scheduled = 5e-4
        batch_size: Count = 500

    class VTrace(Settings):
        takes_memory: ClassVar = {("policy.learn.batch_size", "policy.vtrace"): "trained row"}  # it waits for them all

        rho_clip: Positive = 1.0
        c_clip: Positive = 1.0
        trace_lambda: Fraction = 1.0

    vtrace: VTrace = VTrace()
    model: ActorCriticModelSettings = ActorCriticModelSettings()
    normalize: ActorCriticNormalizeSettings = ActorCriticNormalizeSettings()
    collect: Collect = Collect()
    learn: Learn = Learn()

    def updates_per_step(self, num_envs: int) -> float:
        return self.learn.epochs / self.learn.batch_size


class APPOSettings(IMPALASettings):
    class Learn(KLPenaltySettings, IMPALASettings.Learn):
        epochs: Count = 2
        clip_range: Scheduled | None = 0.4
        ratio_cap: Positive = 2.0
        target_period: Count = 4
        target_period_unit: Literal["env_steps", "updates"] = "updates"
        target_tau: Fraction = 1.0

    learn: Learn = Learn()
