"""The `env` group of a config."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, field_validator, model_validator

from engine.config.types import Count, Settings

_as_list = BeforeValidator(lambda given: [] if given is None else [given] if _is_one(given) else given)
_Kwargs = Annotated[dict[str, Any], BeforeValidator(lambda given: {} if given is None else given)]

FramePadding = Literal["first", "zeros"]  # what stands for the frames before an episode's first

_NOT_FOR_TYPE = {
    "pettingzoo": ("subprocess", "frame_stack", "info_keys"),
    "tensor": ("subprocess", "wrappers", "mask_from_info", "info_keys"),
}


def _is_one(given: Any) -> bool:
    return isinstance(given, str) or callable(given)


class WrapperSettings(Settings):
    type: Any
    kwargs: _Kwargs = {}  # noqa: RUF012 (pydantic copies defaults)

    @model_validator(mode="before")
    @classmethod
    def _name_alone(cls, given: Any) -> Any:
        if _is_one(given):
            return {"type": given}
        if not isinstance(given, Mapping) or any(not str(key).islower() or ":" in key for key in given):
            raise ValueError("should be a wrapper's name, or {type: NAME, kwargs: {...}}")
        return given

    @field_validator("type")
    @classmethod
    def _named_or_callable(cls, given: Any) -> Any:
        if not _is_one(given):
            raise ValueError("should be the name of a Gymnasium wrapper, or module:Name")
        return given


class EvalEnvSettings(Settings):
    """What evaluation's environment has in place of training's."""

    kwargs: _Kwargs = {}  # noqa: RUF012 (each takes the place of the one with its name)
    wrappers: Annotated[list[WrapperSettings], _as_list] | None = None  # the whole list

    @property
    def is_set(self) -> bool:
        return bool(self.kwargs) or self.wrappers is not None


class EnvSettings(Settings):
    fixed_on_resume = (
        "env.type",
        "env.num_envs",
        "env.frame_stack",
        "env.frame_padding",
        "env.mask_from_info",
        "env.mask_from_method",
    )

    type: Literal["gymnasium", "envpool", "pettingzoo", "tensor"] = "gymnasium"
    id: str | None = "CartPole-v1"  # an offline run has none unless it is given
    num_envs: Count = 1
    subprocess: bool = False
    kwargs: _Kwargs = {}  # noqa: RUF012
    wrappers: Annotated[list[WrapperSettings], _as_list] = []  # noqa: RUF012
    frame_stack: Count = 1
    frame_padding: FramePadding = "first"
    mask_from_info: bool = True
    mask_from_method: bool = True
    info_keys: Annotated[list[str], _as_list] = []  # noqa: RUF012

    @property
    def reads_mask_method(self) -> bool:
        return self.mask_from_info and self.mask_from_method  # the method's masks go by way of `info`

    @property
    def names_atari(self) -> bool:
        names = f"{self.id} {[getattr(each.type, '__name__', each.type) for each in self.wrappers]}"
        in_envpool = self.type == "envpool" and str(self.id).endswith("-v5")
        return in_envpool or any(sign in names for sign in ("ALE/", "ale_py", "NoFrameskip-v", "Atari"))

    def evaluated(self, own: EvalEnvSettings) -> "EnvSettings":
        """These, with what evaluation has of its own."""
        wrappers = self.wrappers if own.wrappers is None else own.wrappers
        return self.check({**dict(self), "kwargs": self.kwargs | own.kwargs, "wrappers": wrappers}, "eval.env")

    @model_validator(mode="after")
    def _envpool_can_obey(self) -> Self:
        if self.type == "envpool":
            if self.subprocess:
                raise ValueError("subprocess cannot apply to EnvPool, which has its own threads. Unset it")
            if name := min(self.kwargs.keys() & {"seed", "env_seed", "num_envs", "batch_size"}, default=None):
                raise ValueError(f"kwargs.{name} is set for EnvPool from seed and env.num_envs. Unset it")
        return self

    @model_validator(mode="after")
    def _padding_has_a_stack(self) -> Self:
        if self.frame_padding != "first" and self.frame_stack == 1:
            raise ValueError("frame_padding has no effect unless env.frame_stack is over 1. Set it to first")
        return self

    @model_validator(mode="after")
    def _type_can_obey(self) -> Self:
        for name in _NOT_FOR_TYPE.get(self.type, ()):
            if getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(f"{name} does not work with env.type={self.type}. Unset it")
        return self
