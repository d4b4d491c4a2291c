"""The settings that policies share, and how a built policy adds its own."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import create_model, model_validator

from engine.config.documents import merge
from engine.config.parts import Part
from engine.config.suggestions import group_in
from engine.config.types import Count, Fraction, Natural, Positive, Scheduled, Settings
from policies.execution.settings import OptimizerSettings
from policies.extensible import Extensible, means_another_thing
from policies.networks.settings import ModelSettings

TrainsOn = Literal["fragments", "episodes", "replay", "dataset"]
LearnsFrom = Literal["transitions", "returns", "actions"]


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


class LearnSettings(Extensible):
    newer_keys: ClassVar[tuple[str, ...]] = ("optimizer",)

    learning_rate: Scheduled = 3e-3
    adam_epsilon: Positive = 1e-8
    grad_clip: Positive | None = None
    optimizer: OptimizerSettings = OptimizerSettings()

    @model_validator(mode="after")
    def _optimizer_reads_its_settings(self) -> Self:
        optimizer, usual = self.built_in.optimizer, type(self).model_fields.get("adam_epsilon")
        optimizer.refuse_unread()
        if usual is None or self.adam_epsilon == usual.default:
            return self
        fix = f"Use optimizer.eps alone, with policy.learn.adam_epsilon={usual.default}"
        if not optimizer.is_an_adam:
            raise ValueError(f"adam_epsilon has no effect with optimizer.type={optimizer.type}. {fix}")
        if optimizer.eps not in (None, self.adam_epsilon):
            raise ValueError(f"adam_epsilon and optimizer.eps are one setting, and they differ. {fix}")
        return self


class OnPolicyLearnSettings(LearnSettings):
    batch_size: Count | None = None
    epochs: Count = 1


class PolicySettings(Extensible):
    """The group `policy`. Each group in it has a class of the same name to subclass, such as `Model` and `Learn`."""

    class Model(ModelSettings):
        pass

    class Learn(LearnSettings):
        pass

    fixed_on_resume = ("policy.*",)
    free_on_resume: ClassVar[tuple[str, ...]] = (
        "policy.model.compile",
        "policy.learn.*",
        "policy.explore.*",
        "policy.collect.steps_per_env",
        "policy.gae_lambda",
    )

    trains_on: ClassVar[TrainsOn]
    needs_agents: ClassVar[bool] = False  # it is for multi-agent environments alone
    refuses_batch_norm: ClassVar[str | None] = None  # the reason
    head_keys: ClassVar[tuple[str, ...]] = ()  # those outside `model` that shape its built-in network
    weights_assume: ClassVar[tuple[str, ...]] = ()  # keys that change what weights mean, but not their shape

    type: str | None = None
    discount_factor: Fraction = 0.99
    model: ModelSettings = ModelSettings()
    normalize: NormalizeSettings = NormalizeSettings()
    learn: LearnSettings = LearnSettings()

    @classmethod
    def check(cls, given: object, path: str = "") -> Self:
        checked = super().check(given, path)
        if isinstance(checked.model.encoder, Part):
            checked.model = checked.model.with_encoder_checked(f"{path}.model.encoder".lstrip("."))
        return checked

    @model_validator(mode="after")
    def _batch_norm_can_work(self) -> Self:
        if self.refuses_batch_norm and self.model.built_in.norm == "batch":
            raise ValueError(f"model.norm=batch cannot work here, since {self.refuses_batch_norm}. Use layer")
        return self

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
    class Collect(CollectSettings):
        pass

    class Learn(OnPolicyLearnSettings):
        pass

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


class OffPolicySettings(PolicySettings):
    class Collect(CollectSettings):
        steps_per_env: Count = 4

    class Learn(ReplayLearnSettings):
        pass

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


class OfflineSettings(DatasetSettings):
    class Learn(DatasetLearnSettings):
        pass

    nstep: Count = 1
    learn: DatasetLearnSettings = DatasetLearnSettings()


BY_DATA: dict[TrainsOn, type[PolicySettings]] = {
    "fragments": OnPolicySettings,
    "episodes": OnPolicySettings,
    "replay": OffPolicySettings,
    "dataset": OfflineSettings,
}


def with_defaults(settings: Any, defaults: Mapping[str, Any], may_be_scheduled: bool = False) -> Any:
    """A settings class with other defaults. A new key takes its type from its default."""
    fields: dict[str, Any] = {}
    for name, default in defaults.items():
        known = None if means_another_thing(settings, name, default) else settings.model_fields.get(name)
        if isinstance(default, Mapping) and not (known and group_in(known.annotation) is Part):
            base = known.default if known and isinstance(known.default, Settings) else Settings()
            changes = merge(base.model_dump(exclude_unset=True), default)
            inner = with_defaults(type(base), changes, may_be_scheduled=name in ("learn", "explore"))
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
