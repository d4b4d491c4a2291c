"""The settings that policies share, and how a built policy adds its own."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import create_model, field_validator, model_validator

from engine.config.documents import unsaveable
from engine.config.imports import name_of
from engine.config.types import (
    Count,
    Fraction,
    Natural,
    Positive,
    Scheduled,
    Settings,
)

TrainsOn = Literal["fragments", "episodes", "replay", "dataset"]
LearnsFrom = Literal["transitions", "returns", "actions"]

HIDDEN_SIZES = (64, 64)


class ModelSettings(Settings):
    """The user's own network, or the built-in one: an encoder, dense layers, and then the heads."""

    read_elsewhere: ClassVar[tuple[str, ...]] = ()  # keys that shape another network too, so never lack an effect

    type: str | None = None
    kwargs: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies defaults)
    compile: bool = False
    encoder: Literal["auto", "flat", "a3c", "nature"] = "auto"
    hidden_sizes: tuple[Count, ...] | None = None  # HIDDEN_SIZES, or no layer after convolutions alone
    activation: Literal["tanh", "relu"] = "tanh"

    @field_validator("type", mode="before")
    @classmethod
    def _by_name(cls, value: Any) -> Any:
        if isinstance(value, str) and ":" not in value:
            raise ValueError("should be module:Name, which builds your own network")
        return name_of(value) if callable(value) else value

    @field_validator("kwargs")
    @classmethod
    def _can_be_saved(cls, kwargs: dict[str, Any]) -> dict[str, Any]:
        for name in unsaveable(kwargs):
            raise ValueError(f"{name} should be a plain value, for config.yaml. Pass objects inside your own function")
        return kwargs

    @model_validator(mode="after")
    def _own_model_is_named(self) -> Self:
        for name in ("kwargs", "compile"):
            if self.type is None and getattr(self, name):
                raise ValueError(f"{name} has no effect unless policy.model.type names your own network")
        return self


class MemoryModelSettings(ModelSettings):
    """The memory comes between the dense layers and the heads."""

    memory: Literal["none", "lstm", "gru"] = "none"
    memory_size: Count = 256

    @field_validator("memory", mode="before")
    @classmethod
    def _null_is_none(cls, value: Any) -> Any:
        return "none" if value is None else value

    @model_validator(mode="after")
    def _memory_size_is_used(self) -> Self:
        if self.memory == "none" and self.memory_size != type(self).model_fields["memory_size"].default:
            raise ValueError("memory_size has no effect unless policy.model.memory is lstm or gru")
        return self


class ActorCriticModelSettings(MemoryModelSettings):
    initial_std: Positive = 1.0  # in half ranges of the action


class NormalizeSettings(Settings):
    observations: bool | Literal["auto"] = False  # auto: where the observations have any numbers
    rewards: bool | Literal["auto"] = False  # auto: where an actor and a critic share layers


class ActorCriticNormalizeSettings(NormalizeSettings):
    rewards: bool | Literal["auto"] = "auto"

    @model_validator(mode="before")
    @classmethod
    def _from_any_policys(cls, given: object) -> object:
        return given.model_dump() if isinstance(given, NormalizeSettings) else given


class CollectSettings(Settings):
    steps_per_env: Count = 256
    episodes: Count | None = None


class LearnSettings(Settings):
    learning_rate: Scheduled = 3e-3
    adam_epsilon: Positive = 1e-8
    grad_clip: Positive | None = None


class OnPolicyLearnSettings(LearnSettings):
    batch_size: Count | None = None
    epochs: Count = 1


class PolicySettings(Settings):
    fixed_on_resume = ("policy.*",)
    free_on_resume: ClassVar[tuple[str, ...]] = (
        "policy.learn.*",
        "policy.explore.*",
        "policy.collect.steps_per_env",
        "policy.gae_lambda",
    )

    trains_on: ClassVar[TrainsOn]
    needs_agents: ClassVar[bool] = False  # it is for multi-agent environments alone

    type: str | None = None
    discount_factor: Fraction = 0.99
    model: ModelSettings = ModelSettings()
    normalize: NormalizeSettings = NormalizeSettings()
    learn: LearnSettings = LearnSettings()

    @model_validator(mode="after")
    def _steps_per_env_is_used(self) -> Self:
        collect = getattr(self, "collect", None)
        if not isinstance(collect, CollectSettings) or collect.episodes is None:
            return self
        if collect.steps_per_env != (usual := type(collect).model_fields["steps_per_env"].default):
            raise ValueError(
                "collect.steps_per_env has no effect, since collect.episodes takes its place. "
                f"Unset one of them; the default is policy.collect.steps_per_env={usual}"
            )
        return self

    def updates_per_step(self, num_envs: int) -> float:
        raise NotImplementedError


class OnPolicySettings(PolicySettings):
    trains_on: ClassVar[TrainsOn] = "fragments"

    collect: CollectSettings = CollectSettings()
    learn: OnPolicyLearnSettings = OnPolicyLearnSettings()

    def updates_per_step(self, num_envs: int) -> float:
        rows = self.collect.steps_per_env * num_envs
        return self.learn.epochs / min(rows, self.learn.batch_size or rows)


class ReplayLearnSettings(LearnSettings):
    learning_rate: Scheduled = 5e-4
    grad_clip: Positive | None = 10.0
    batch_size: Count = 32
    updates_per_step: Positive = 1.0
    warmup_steps: Natural = 1000
    target_period: Count = 500
    target_period_unit: Literal["env_steps", "updates"] = "env_steps"
    target_tau: Fraction = 1.0


class ReplayPolicySettings(PolicySettings):
    class Collect(CollectSettings):
        steps_per_env: Count = 4

    trains_on: ClassVar[TrainsOn] = "replay"

    nstep: Count = 1
    collect: Collect = Collect()
    learn: ReplayLearnSettings = ReplayLearnSettings()

    def updates_per_step(self, num_envs: int) -> float:
        return self.learn.updates_per_step


class DatasetSettings(PolicySettings):
    """Each step of the run is one update. `learns_from` says what a batch's rows must hold.

    With "returns", their reward, discount and next_obs span the rest of the episode. With "actions", the data needs
    no rewards. Only "transitions" go with priorities and reward models.
    """

    trains_on: ClassVar[TrainsOn] = "dataset"
    learns_from: ClassVar[LearnsFrom] = "transitions"

    def updates_per_step(self, num_envs: int) -> float:
        return 1.0


class DatasetLearnSettings(LearnSettings):
    target_period_unit: ClassVar[str] = "updates"  # not a setting: the two units are one

    learning_rate: Scheduled = 3e-4
    batch_size: Count = 256
    target_period: Count = 500
    target_tau: Fraction = 1.0


class DatasetPolicySettings(DatasetSettings):
    nstep: Count = 1
    learn: DatasetLearnSettings = DatasetLearnSettings()


Algorithms = dict[str, tuple[str, type[PolicySettings]]]  # by policy.type: the policy's name, and its settings
BY_DATA: dict[TrainsOn, type[PolicySettings]] = {
    "fragments": OnPolicySettings,
    "episodes": OnPolicySettings,
    "replay": ReplayPolicySettings,
    "dataset": DatasetPolicySettings,
}


def with_defaults(settings: Any, defaults: Mapping[str, Any], may_be_scheduled: bool = False) -> Any:
    """A settings class with other defaults. A new key takes its type from its default."""
    fields: dict[str, Any] = {}
    for name, default in defaults.items():
        known = settings.model_fields.get(name)
        if isinstance(default, Mapping):
            base = type(known.default) if known and isinstance(known.default, Settings) else Settings
            inner = with_defaults(base, default, may_be_scheduled=name in ("learn", "explore"))
            fields[name] = (inner, inner.check({}, name))
        elif known:
            fields[name] = (known.rebuild_annotation(), getattr(settings.check({name: default}), name))
        elif may_be_scheduled and (is_schedule(default) or (isinstance(default, float) and default >= 0)):
            fields[name] = (Scheduled, default)
        else:
            fields[name] = (Any if default is None else type(default), default)
    return create_model(settings.__name__, __base__=settings, **fields)


def is_schedule(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], list | tuple)
