"""DDPG, TD3, SAC, their variants, and CQL."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from engine.config.types import (
    Count,
    Fraction,
    Natural,
    NonNegative,
    Number,
    Positive,
    Scheduled,
    ScheduledFraction,
    Settings,
)
from policies.core.settings import (
    DatasetLearnSettings,
    LearnSettings,
    NormalizeSettings,
    OfflineSettings,
    OffPolicySettings,
    ReplayLearnSettings,
)
from policies.execution.settings import OptimizerSettings
from policies.extensible import Extensible
from policies.networks.settings import Activation, Norm, ValueModelSettings


class CriticModelSettings(ValueModelSettings):
    hidden_sizes: tuple[Count, ...] | None = (256, 256)
    activation: Activation = "relu"


class CriticLearnSettings(LearnSettings):
    learning_rate: Scheduled = 1e-3
    actor_learning_rate: Scheduled | None = None  # by default the critics'
    grad_clip: Positive | None = None
    batch_size: Count = 256
    target_period: Count = 1
    target_tau: Fraction = 0.005


class OnlineLearnSettings(ReplayLearnSettings):
    target_period_unit: Literal["env_steps", "updates"] = "updates"


class RandomActionSettings(Settings):
    random_steps: Natural | None = None  # by default learn.warmup_steps
    epsilon: ScheduledFraction = 0.0


class CriticCountSettings(Extensible):
    newer_keys: ClassVar[tuple[str, ...]] = ("critics",)

    twin: bool = False
    critics: Count | None = None  # by default two if `twin`, and else one

    @property
    def critic_count(self) -> int:
        return self.built_in.critics or 1 + self.twin

    @model_validator(mode="after")
    def _counts_agree(self) -> Self:
        usual = type(self).model_fields["twin"].default
        if self.twin != usual and self.critic_count != 1 + self.twin:
            raise ValueError(
                f"twin={str(self.twin).lower()} and critics={self.critics} disagree on the number of critics. "
                f"Use critics alone, with policy.twin={str(usual).lower()}"
            )
        return self


class DDPGSettings(CriticCountSettings, OffPolicySettings):
    class Model(CriticModelSettings):
        pass

    class Explore(RandomActionSettings):
        sigma: Scheduled = 0.1
        theta: Fraction = 0.15

    class Learn(CriticLearnSettings, OnlineLearnSettings):
        actor_period: Count = 1
        target_noise: Scheduled = 0.0
        target_noise_clip: Positive = 0.5

    action_noise: Literal["gaussian", "ornstein-uhlenbeck"] = "gaussian"
    model: CriticModelSettings = CriticModelSettings()
    explore: Explore = Explore()
    learn: Learn = Learn()


class TD3Settings(DDPGSettings):
    class Learn(DDPGSettings.Learn):
        actor_period: Count = 2
        target_period: Count = 2
        target_noise: Scheduled = 0.2

    twin: bool = True
    learn: Learn = Learn()


Layers = Annotated[tuple[Count, ...], Field(min_length=1)]


class TD7Settings(TD3Settings):
    class Model(CriticModelSettings):
        hidden_sizes: Layers = (256, 256)
        critic_hidden_sizes: Layers | None = None
        activation: Activation = "elu"  # the actor's is ReLU
        embedding_size: Count = 256

    class Collect(TD3Settings.Collect):
        steps_per_env: Count = 1  # so that a new candidate starts with an episode

    class Learn(TD3Settings.Learn):
        learning_rate: Scheduled = 3e-4
        warmup_steps: Natural = 25_000
        target_period: Count = 250
        target_tau: Fraction = 1.0

    class Assessment(Settings):
        short_updates: Natural = 750_000  # until then an assessment is one episode
        episodes: Count = 20
        leniency: Fraction = 0.1  # the share by which the checkpoint's score is lowered then

    assessment: Assessment | None = Assessment()
    model: Model = Model()
    collect: Collect = Collect()
    learn: Learn = Learn()

    @model_validator(mode="after")
    def _keeps_its_meaning(self) -> Self:
        if self.nstep != 1:
            raise ValueError(
                f"nstep={self.nstep} would hide the next state, which TD7's embedding predicts. Set it to 1"
            )
        if self.normalize.observations and self.assessment is not None:
            raise ValueError(
                "normalize.observations would change what TD7's policy checkpoint sees after it was assessed. "
                "Unset it, or set policy.assessment=null"
            )
        return self


class VAESettings(Settings):
    takes_memory: ClassVar = {("policy.vae.batch_size",): "trained row"}
    free_on_resume = ("policy.vae.learning_rate", "policy.vae.*_weight")

    embedding_size: Count = 6
    latent_size: Count = 6
    hidden_sizes: tuple[Count, ...] = (64, 64)
    learning_rate: NonNegative = 1e-3
    batch_size: Count = 128
    pretrain_updates: Natural = 1_000
    period: Count = 4
    kl_weight: NonNegative = 0.5
    free_nats: NonNegative = 3.0
    dynamics_weight: NonNegative = 10.0
    central_share: Annotated[Fraction, Field(gt=0)] = 0.96
    tolerance: NonNegative = 0.1
    centring_weight: NonNegative = 0.0


class TD3VAESettings(TD3Settings):
    vae: VAESettings = VAESettings()


class SoftLearnSettings(CriticLearnSettings):
    learning_rate: Scheduled = 3e-4
    temperature: Scheduled = 1.0
    target_entropy: Number | None = None


class SoftSettings(CriticCountSettings):
    entropy_per_component: ClassVar[float] = -1  # of a continuous action, where learn.target_entropy is null

    twin: bool = True
    auto_temperature: bool = True
    backup_entropy: bool = True
    learn: SoftLearnSettings

    @model_validator(mode="after")
    def _temperature_can_adapt(self) -> Self:
        if self.auto_temperature:
            _check_start(self.learn, "temperature", "auto_temperature")
        return self


class SACSettings(SoftSettings, OffPolicySettings):
    class Model(CriticModelSettings):
        pass

    class Learn(SoftLearnSettings, OnlineLearnSettings):
        pass

    class Explore(RandomActionSettings):
        correlation: Annotated[Fraction, Field(lt=1)] = 0.0

    model: CriticModelSettings = CriticModelSettings()
    explore: Explore = Explore()
    learn: Learn = Learn()


class TQCSettings(SACSettings):
    takes_memory: ClassVar = {("policy.learn.batch_size", "policy.quantiles"): "number"}

    quantiles: Annotated[Count, Field(ge=2)] = 25
    dropped_quantiles: Natural = 2  # for each critic

    @model_validator(mode="after")
    def _some_are_kept(self) -> Self:
        if self.dropped_quantiles >= self.quantiles:
            raise ValueError(
                f"dropped_quantiles={self.dropped_quantiles} leaves none of a critic's {self.quantiles} quantiles. "
                "Lower it, or raise policy.quantiles"
            )
        return self


class CrossQSettings(SACSettings):
    class Model(CriticModelSettings):
        critic_hidden_sizes: tuple[Count, ...] | None = (1024, 1024)
        norm: Norm = "batch"
        renorm_momentum: Annotated[Fraction, Field(gt=0)] = 0.01
        renorm_warmup: Natural = 100_000

    class Learn(SACSettings.Learn):
        learning_rate: Scheduled = 1e-3
        optimizer: OptimizerSettings = OptimizerSettings(betas=(0.5, 0.999))
        actor_period: Count = 3

    head_keys: ClassVar[tuple[str, ...]] = ("model.renorm_momentum", "model.renorm_warmup")

    model: Model = Model()
    learn: Learn = Learn()


class DroQSettings(SACSettings):
    class Model(CriticModelSettings):
        norm: Norm = "layer"
        dropout: Annotated[Fraction, Field(lt=1)] = 0.01

    class Collect(SACSettings.Collect):
        steps_per_env: Count = 1

    class Learn(SACSettings.Learn):
        updates_per_step: Positive = 20.0
        warmup_steps: Natural = 5000
        actor_period: Count = 20

    head_keys: ClassVar[tuple[str, ...]] = ("model.dropout",)

    target_critics: Count | None = None  # how many are drawn for each target; by default all
    model: Model = Model()
    collect: Collect = Collect()
    learn: Learn = Learn()


class SimBaSettings(SACSettings):
    class Model(CriticModelSettings):
        hidden_sizes: Layers = (128,)
        critic_hidden_sizes: Layers | None = (512, 512)

        @model_validator(mode="after")
        def _blocks_can_be_added(self) -> Self:
            for name in ("hidden_sizes", "critic_hidden_sizes"):
                if len(set(getattr(self, name) or ())) > 1:
                    raise ValueError(f"{name} has the width of each residual block, so its numbers should be equal")
            return self

    class Learn(SACSettings.Learn):
        learning_rate: Scheduled = 1e-4
        optimizer: OptimizerSettings = OptimizerSettings(type="adamw")
        temperature: Scheduled = 0.01
        updates_per_step: Positive = 2.0
        warmup_steps: Natural = 5000

    entropy_per_component: ClassVar[float] = -0.5

    twin: bool = False
    normalize: NormalizeSettings = NormalizeSettings(observations="auto")
    model: Model = Model()
    learn: Learn = Learn()


class CQLSettings(SoftSettings, OfflineSettings):
    takes_memory: ClassVar = {("policy.learn.batch_size", "policy.learn.action_samples"): "number"}

    class Model(CriticModelSettings):
        pass

    class Learn(SoftLearnSettings, DatasetLearnSettings):
        actor_learning_rate: Scheduled | None = 1e-4
        conservative_weight: Scheduled = 5.0
        action_samples: Count = 10
        gap_target: Number = 10.0

    refuses_batch_norm: ClassVar[str | None] = "the penalty compares two batches, and each would have its own scale"

    backup_entropy: bool = False
    lagrangian: bool = False
    cloning_steps: Natural = 0
    model: CriticModelSettings = CriticModelSettings()
    learn: Learn = Learn()

    @model_validator(mode="after")
    def _penalty_can_adapt(self) -> Self:
        if self.lagrangian:
            _check_start(self.learn, "conservative_weight", "lagrangian")
        return self


def _check_start(learn: Settings, name: str, switch: str) -> None:
    start = getattr(learn, name)
    if not (isinstance(start, float) and start):
        raise ValueError(
            f"learn.{name} is where the tuning starts, so it should be one number above 0. "
            f"To fix or schedule it, set policy.{switch}=false"
        )
