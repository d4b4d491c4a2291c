"""The `mbpo` and `mb_mpo` groups of a config. No torch, so that mistakes show at once."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from engine.config.imports import name_of
from engine.config.schema import setting
from engine.config.types import Count, Fraction, Number, Positive, Scheduled, Settings
from engine.errors import ConfigError
from middleware.enhancers import EnhancerSettings
from policies.core.settings import TrainsOn


def _function_name(value: Any) -> Any:
    if isinstance(value, str) and ":" not in value:
        raise ValueError("should be module:function")
    return name_of(value) if callable(value) else value


class DynamicsSettings(Settings):
    members: Count = 7
    elites: Count | None = 5  # None for all
    deterministic: bool = False
    hidden_sizes: tuple[Count, ...] = (200, 200, 200, 200)
    learning_rate: Positive = 1e-3
    batch_size: Count = 256
    max_updates: Count = 1_000
    patience: Count = 3

    @model_validator(mode="after")
    def _elites_are_members(self) -> Self:
        if self.elites is not None and self.elites > self.members:
            raise ValueError(f"elites ({self.elites}) are the best of the members ({self.members}), so cannot be more")
        return self


class MbpoSettings(EnhancerSettings):
    takes_memory: ClassVar = {("mbpo.rollouts",): "row"}
    key, algorithms = "mbpo", ("sac", "td3", "ddpg")
    read_by = ("mbpo_data_enhancer", "IMAGINED")
    stages: ClassVar = {"mbpo_data_enhancer": {"type": "mbpo_data_enhancer", "replace": "replay_sampler"}}
    fixed_on_resume = (
        "mbpo.model.members",
        "mbpo.model.deterministic",
        "mbpo.model.hidden_sizes",
        "mbpo.held_out_share",
    )

    refit_every: Count = 250
    rollouts: Count = 10_000
    rollout_length: Scheduled = 1.0
    keep_refits: Count = 4
    real_share: Annotated[Fraction, Field(lt=1)] = 0.05
    held_out_share: Annotated[Number, Field(gt=0, lt=1)] = 0.2
    terminated: str | None = None
    model: DynamicsSettings = DynamicsSettings()

    @field_validator("terminated", mode="before")
    @classmethod
    def _by_name(cls, value: Any) -> Any:
        return _function_name(value)

    @field_validator("rollout_length")
    @classmethod
    def _takes_a_step(cls, length: Any) -> Any:
        if min([level for _, level in length] if isinstance(length, list) else [length]) < 1:
            raise ValueError("should be 1 or more")
        return length

    def check_with(self, config: Mapping[str, Any], trains_on: TrainsOn) -> None:
        super().check_with(config, trains_on)
        check_suits_mbpo(config)


class MbMpoSettings(EnhancerSettings):
    takes_memory: ClassVar = {("mb_mpo.rollouts", "mb_mpo.horizon"): "row", ("mb_mpo.replay_size",): "stored row"}
    key, algorithms = "mb_mpo", ("mb-mpo",)
    read_by = ("imagined_task_sampler", "IMAGINED")
    fixed_on_resume = (
        "mb_mpo.model.members",
        "mb_mpo.model.elites",
        "mb_mpo.model.deterministic",
        "mb_mpo.model.hidden_sizes",
        "mb_mpo.held_out_share",
        "mb_mpo.replay_size",
    )

    class Model(DynamicsSettings):
        members: Count = 5
        elites: Count | None = None
        deterministic: bool = True
        hidden_sizes: tuple[Count, ...] = (512, 512, 512)

    reward: str | None = None
    terminated: str | None = None
    rollouts: Count = 20  # in each round of each member
    horizon: Count = 100
    starts: Literal["initial", "visited"] = "initial"
    replay_size: Count = 100_000
    held_out_share: Annotated[Number, Field(gt=0, lt=1)] = 0.2
    model: Model = Model()

    @field_validator("reward", "terminated", mode="before")
    @classmethod
    def _by_name(cls, value: Any, info: ValidationInfo) -> Any:
        return value if info.field_name == "reward" and value == "learned" else _function_name(value)

    def check_with(self, config: Mapping[str, Any], trains_on: TrainsOn) -> None:
        super().check_with(config, trains_on)
        if config.get("replay") is not None:
            kind = setting(config, "policy.type")
            raise ConfigError(f"replay: {kind} keeps real steps only to fit its models. Set mb_mpo.replay_size.")


def check_suits_mbpo(cfg: Mapping[str, Any]) -> None:
    """Imagined rows are single steps, with no episode, priority or reward model behind them."""
    clashes = {
        "policy.nstep=1": setting(cfg, "policy.nstep", 1) != 1,
        "replay.prioritized=false": setting(cfg, "replay.prioritized", False),
        "her=null": cfg.get("her") is not None,
        "reward_model.type=none": setting(cfg, "reward_model.type", None) not in (None, "none"),
    }
    if fix := next(filter(clashes.get, clashes), None):
        raise ConfigError(f"mbpo cannot be combined with {fix.partition('=')[0]}, which needs real rows. Set {fix}.")
