"""The settings that the engine itself reads. Policies and stages define their own groups."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import Field, field_validator, model_validator

from engine.config.data_settings import Location
from engine.config.env_settings import EnvSettings, EvalEnvSettings
from engine.config.types import Count, Fraction, Natural, Number, Positive, ScheduledFraction, Settings
from engine.errors import ConfigError

Group = TypeVar("Group", bound=Settings)
_LONGEST_ATARI_GAME = 108_000  # frames, after which ALE itself ends one


class RunSettings(Settings):
    fixed_on_resume = ("run.collectors", "run.evaluators", "run.init_from")

    env_steps: Count = 100_000
    name: str = "run"
    init_from: Location | None = None
    device: str = "cpu"
    compile: Any = "auto"
    threads: Count | None = None
    checkpoint_every: Count | None = None
    checkpoint_seconds: Positive | None = 300.0
    keep_checkpoints: Count | None = 5
    log_every: Count = 1_000
    collectors: Natural = 0  # processes of their own; with none, the learner collects
    evaluators: Annotated[Natural, Field(le=1)] = 0
    learners: Count = 1
    cluster: str | None = None
    lockstep: bool | None = None  # by default, only if the policy cannot train on data from older weights
    queue: Count = 2
    timeout: Positive = 120.0
    restarts: Natural = 3

    @property
    def processes(self) -> int:
        return self.learners + self.evaluators + self.collectors

    def idle_role_settings(self) -> list[str]:
        """The settings that were changed, though there is no process for them to act on."""
        idle = ["lockstep", "queue"] if not self.collectors else []
        idle += ["cluster", "timeout", "restarts"] if self.processes == 1 else []
        return [name for name in idle if getattr(self, name) != type(self).model_fields[name].default]

    @field_validator("compile")
    @classmethod
    def _known_mode(cls, value: Any) -> Any:
        if value != "auto" and not isinstance(value, bool):
            raise ValueError("should be auto, true or false")
        return value

    @field_validator("name")
    @classmethod
    def _usable_as_folder(cls, value: str) -> str:
        if not value or "/" in value or "\\" in value:
            raise ValueError("should be a plain name; choose the folder with --out")
        return value


class EvalSettings(Settings):
    every: Count | None = 10_000
    episodes: Count = 20
    num_envs: Count = 10
    max_episode_steps: Count = 10_000
    stop_value: Number | None = None
    deterministic: bool = True
    env: EvalEnvSettings = EvalEnvSettings()

    @model_validator(mode="after")
    def _stop_value_is_checked(self) -> Self:
        if self.stop_value is not None and self.every is None:
            raise ValueError("stop_value is compared at each periodic evaluation, so it needs eval.every")
        return self


class PlaceSettings(Settings):
    fixed_on_resume = ("replay.*",)
    free_on_resume = ("replay.beta", "replay.device")

    device: Literal["cpu"] | None = None  # by default, run.device


class PrioritySettings(PlaceSettings):
    prioritized: bool = False
    alpha: Fraction = 0.6
    beta: ScheduledFraction | None = None  # from 0.4 to 1 over the run

    @model_validator(mode="after")
    def _priorities_are_used(self) -> Self:
        if not self.prioritized and (self.beta is not None or self.alpha != type(self).model_fields["alpha"].default):
            raise ValueError("alpha and beta have no effect unless replay.prioritized=true")
        return self


class ReplaySettings(PrioritySettings):
    takes_memory: ClassVar = {("replay.size",): "stored row"}

    size: Count = 50_000


class EngineSettings(Settings):
    fixed_on_resume = ("seed",)

    seed: Natural = 0
    env: EnvSettings = EnvSettings()
    run: RunSettings = RunSettings()
    eval: EvalSettings = EvalSettings()

    @classmethod
    def of(cls, cfg: Mapping[str, Any] | None) -> Self:
        """The engine's part of a whole config."""
        settings = cls.check({key: value for key, value in (cfg or {}).items() if key in cls.model_fields})
        settings.env.evaluated(settings.eval.env)  # which refuses what this type of environment cannot obey
        if settings.env.names_atari and "max_episode_steps" not in settings.eval.model_fields_set:
            settings.eval = settings.eval.model_copy(update={"max_episode_steps": _LONGEST_ATARI_GAME})
        return settings


def group(cfg: Mapping[str, Any], name: str, settings: type[Group]) -> Group:
    """One checked group of a config; its defaults if the config leaves it out."""
    return settings.check(cfg.get(name), name)


_REQUIRED: Any = object()


def setting(cfg: Mapping[str, Any], key: str, default: Any = _REQUIRED) -> Any:
    """The value at a dotted key, for a stage that needs one setting of a group that is not its own."""
    value: Any = cfg
    for part in key.split("."):
        if not isinstance(value, Mapping) or part not in value:
            if default is _REQUIRED:
                raise ConfigError(f"This stage needs the setting {key}. Load a preset whose policy.type has it.")
            return default
        value = value[part]
    return value
