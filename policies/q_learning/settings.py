"""SimpleQ, DQN, R2D2, NGU and PQN."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from engine.config.types import Count, Fraction, Natural, Number, Positive, Scheduled, ScheduledFraction, Settings
from policies.core.settings import OffPolicySettings, OnPolicySettings, ReplayLearnSettings
from policies.execution.settings import OptimizerSettings
from policies.networks.settings import Activation, MemoryModelSettings, ModelSettings, Norm

_FALLING_EPSILON = ((0, 1.0), (10_000, 0.02))


class SimpleQSettings(OffPolicySettings):
    class Model(ModelSettings):
        activation: Activation = "relu"

    class Explore(Settings):
        epsilon: ScheduledFraction = _FALLING_EPSILON

    model: Model = Model()
    explore: Explore = Explore()
    epsilon_ladder: Positive | None = None


class SupportSettings(Settings):
    """The returns that a distributional network gives probabilities for."""

    takes_memory: ClassVar = {
        ("policy.learn.batch_size", "policy.distributional.atoms"): "number",
        ("policy.distributional.atoms",): "output",
    }

    atoms: Annotated[Count, Field(ge=2)] = 51
    low: Number = -10.0
    high: Number = 10.0

    @model_validator(mode="after")
    def _is_a_range(self) -> Self:
        if self.low >= self.high:
            raise ValueError(f"low ({self.low:g}) should be less than high ({self.high:g})")
        return self


class DQNSettings(SimpleQSettings):
    head_keys: ClassVar[tuple[str, ...]] = ("dueling", "distributional", "noisy")
    weights_assume: ClassVar[tuple[str, ...]] = ("distributional.low", "distributional.high")

    double: bool = True
    dueling: bool = True
    distributional: SupportSettings | None = None
    noisy: bool = False
    noise_scale: Positive = 0.5

    @field_validator("distributional", mode="before")
    @classmethod
    def _as_a_switch(cls, value: Any) -> Any:
        return {} if value is True else None if value is False else value

    @model_validator(mode="after")
    def _noise_takes_the_place_of_epsilon(self) -> Self:
        if not self.noisy:
            if self.noise_scale != type(self).model_fields["noise_scale"].default:
                raise ValueError("noise_scale has no effect unless policy.noisy=true")
            return self
        if self.explore.epsilon == _FALLING_EPSILON:  # only the default is a tuple; one that is given still applies
            self.explore = self.explore.model_copy(update={"epsilon": 0.0})
        if self.epsilon_ladder is not None and self.explore.epsilon == 0:
            raise ValueError("epsilon_ladder has no effect, since with noisy epsilon is 0. Set policy.explore.epsilon")
        return self


class SequenceSettings(Settings):
    """A policy with this group trains on sequences, and `replay_sampler` draws them."""

    length: Count = 80
    burn_in: Natural = 40
    overlap: Annotated[Fraction, Field(lt=1)] = 0.5


class R2D2Settings(SimpleQSettings):
    class Model(MemoryModelSettings, SimpleQSettings.Model):
        activation: Activation = "relu"
        memory: Literal["lstm", "gru"] = "lstm"
        memory_size: Count = 64

    class Learn(ReplayLearnSettings):
        learning_rate: Scheduled = 1e-4
        updates_per_step: Positive = 0.1

    head_keys: ClassVar[tuple[str, ...]] = ("dueling",)
    weights_assume: ClassVar[tuple[str, ...]] = ("value_rescaling",)

    discount_factor: Fraction = 0.997
    nstep: Count = 5
    dueling: bool = True
    value_rescaling: bool = True
    sequence: SequenceSettings = SequenceSettings()
    model: Model = Model()
    learn: Learn = Learn()


class NGUSettings(R2D2Settings):
    class Family(Settings):
        """Its most curious member. The first has no bonus, and the policy's own discount factor."""

        takes_memory: ClassVar = {("policy.family.size",): "output"}

        size: Annotated[Count, Field(ge=2)] = 32
        bonus_weight: Positive = 0.3
        discount_factor: Fraction = 0.99

    family: Family = Family()


class PQNSettings(OnPolicySettings):
    class Model(SimpleQSettings.Model):
        normalizes_convolutions: ClassVar[bool] = True

        norm: Norm = "layer"

    class Collect(OnPolicySettings.Collect):
        steps_per_env: Count = 128

    class Explore(SimpleQSettings.Explore):
        pass

    class Learn(OnPolicySettings.Learn):
        learning_rate: Scheduled = 2.5e-4
        optimizer: OptimizerSettings = OptimizerSettings(type="radam")
        grad_clip: Positive | None = 10.0
        batch_size: Count | None = 128
        epochs: Count = 4

    free_on_resume = ("policy.q_lambda",)
    refuses_batch_norm: ClassVar[str | None] = "the values that it acts on would not be those that it fits"

    q_lambda: Fraction = 0.65
    model: Model = Model()
    collect: Collect = Collect()
    explore: Explore = Explore()
    learn: Learn = Learn()
