"""The settings of the built-in networks: the group `policy.model`."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal, Self

from pydantic import field_validator, model_validator

from engine.config.imports import name_of
from engine.config.parts import Kind, Part, saveable
from engine.config.types import Count, Positive
from engine.errors import ConfigError, did_you_mean
from policies.extensible import Extensible, means_another_thing

Activation = Literal["tanh", "relu", "elu", "gelu", "silu", "leaky_relu", "mish"]
Norm = Literal["none", "layer", "batch"]
Init = Literal["auto", "orthogonal", "uniform"]

HIDDEN_SIZES = (64, 64)
ENCODERS = Kind(
    "encoder",
    "treadle.encoders",
    built_in={
        "flat": "policies.networks.flattening:FlatEncoder",
        "a3c": "policies.networks.images:A3CEncoder",
        "nature": "policies.networks.images:NatureEncoder",
        "impala": "policies.networks.images:IMPALAEncoder",
        "minatar": "policies.networks.images:MinAtarEncoder",
    },
    supplied=("observation_space", "action_space", "cfg"),
    members=(("forward", "state_dict"),),
)
_OUR_ENCODERS = ("auto", *ENCODERS.built_in)


class ModelSettings(Extensible):
    """The user's own network, or the built-in one: an encoder, dense layers, and then the heads."""

    newer_keys: ClassVar[tuple[str, ...]] = ("norm", "init")
    normalizes_convolutions: ClassVar[bool] = False  # norm=layer holds for the built-in encoders' layers too

    type: str | None = None
    kwargs: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies defaults)
    compile: bool | None = None
    encoder: str | Part = "auto"  # a string only if it is built in and has no kwargs
    hidden_sizes: tuple[Count, ...] | None = None  # HIDDEN_SIZES, or no layer after convolutions alone
    activation: Activation = "tanh"
    norm: Norm = "none"
    init: Init = "auto"

    @property
    def encoder_part(self) -> Part:
        return Part(type=self.encoder) if isinstance(self.encoder, str) else self.encoder

    @property
    def has_own_encoder(self) -> bool:
        return self.encoder_part.type not in _OUR_ENCODERS

    @property
    def read_elsewhere(self) -> tuple[str, ...]:
        """The keys that shape another network too, and so never lack an effect."""
        return ()

    def critic_sizes(self, actor_sizes: Sequence[int]) -> Sequence[int]:
        return actor_sizes

    @classmethod
    def check(cls, given: object, path: str = "") -> Self:
        return super().check(given, path).with_encoder_checked(f"{path or 'policy.model'}.encoder")

    def with_encoder_checked(self, key: str) -> Self:
        """With the encoder's kwargs held against its signature, and its defaults filled in. That imports it."""
        if isinstance(self.encoder, str):
            return self
        name = self.encoder.type
        if ":" not in name and did_you_mean(name, ["auto"]) and name not in ENCODERS.installed():
            raise ConfigError(f"{key}: unknown encoder '{name}'. Did you mean 'auto'?")
        make = ENCODERS.find(name, key)
        if hasattr(make, "state_dict") and not isinstance(make, type):
            raise ConfigError(f"{key}: each network builds an encoder of its own, so give the class and not an object.")
        kwargs = ENCODERS.filled(make, self.encoder.kwargs, key)
        return self.model_copy(update={"encoder": self.encoder.with_kwargs(kwargs)})

    @field_validator("type", mode="before")
    @classmethod
    def _by_name(cls, value: Any) -> Any:
        if isinstance(value, str) and ":" not in value:
            raise ValueError("should be module:Name, which builds your own network")
        return name_of(value) if callable(value) else value

    @field_validator("kwargs")
    @classmethod
    def _can_be_saved(cls, kwargs: dict[str, Any]) -> dict[str, Any]:
        return saveable(kwargs)

    @field_validator("encoder", mode="before")
    @classmethod
    def _as_a_part(cls, given: object) -> str | Part:
        part = Part.model_validate(given)
        if part.type == "auto" and part.kwargs:
            raise ValueError("auto takes no kwargs. Name the encoder that they are for")
        return part.type if part.type in _OUR_ENCODERS and not part.kwargs else part

    @field_validator("norm", mode="before")
    @classmethod
    def _null_is_no_norm(cls, value: object) -> object:
        is_own = value is None and means_another_thing(cls, "norm", cls.model_fields["norm"].default)
        return "none" if value is None and not is_own else value

    @model_validator(mode="after")
    def _own_code_is_named(self) -> Self:
        if self.type is None and self.kwargs:
            raise ValueError(
                "kwargs has no effect unless policy.model.type names your own network. "
                "An encoder's go in policy.model.encoder.kwargs"
            )
        if self.type is None and self.compile and not self.has_own_encoder:
            raise ValueError("compile has no effect unless policy.model.type or policy.model.encoder names your own")
        return self


class ValueModelSettings(ModelSettings):
    """For an actor beside a critic. Once the critic has sizes of its own, `hidden_sizes` are the actor's alone."""

    newer_keys: ClassVar[tuple[str, ...]] = ("critic_hidden_sizes",)

    critic_hidden_sizes: tuple[Count, ...] | None = None

    def critic_sizes(self, actor_sizes: Sequence[int]) -> Sequence[int]:
        sizes = self.built_in.critic_hidden_sizes
        return actor_sizes if sizes is None else sizes


class MemoryModelSettings(ModelSettings):
    """The memory comes between the dense layers and the heads."""

    memory: Literal["none", "lstm", "gru"] = "none"
    memory_size: Count = 256

    @field_validator("memory", mode="before")
    @classmethod
    def _null_is_none(cls, value: Any) -> Any:
        return "none" if value is None else value

    @model_validator(mode="after")
    def _fits_the_memory(self) -> Self:
        if self.memory == "none" and self.memory_size != type(self).model_fields["memory_size"].default:
            raise ValueError("memory_size has no effect unless policy.model.memory is lstm or gru")
        if self.memory != "none" and self.built_in.norm == "batch":
            raise ValueError("norm=batch would show a memory the steps that come later. Use norm=layer")
        return self


class ActorCriticModelSettings(MemoryModelSettings, ValueModelSettings):
    newer_keys: ClassVar[tuple[str, ...]] = ("share_encoder",)

    initial_std: Positive = 1.0  # in half ranges of the action
    share_encoder: bool = True  # if false, the critic has one of its own, and so shares nothing with the actor

    @model_validator(mode="after")
    def _critic_has_layers_of_its_own(self) -> Self:
        is_shared = self.memory != "none" and "critic_hidden_sizes" not in self.read_elsewhere
        if is_shared and self.built_in.critic_hidden_sizes is not None:
            raise ValueError(
                "critic_hidden_sizes has no effect beside a memory, where actor and critic share every dense layer. "
                "Unset it"
            )
        if self.memory != "none" and not self.built_in.share_encoder:
            raise ValueError("share_encoder=false cannot work beside a memory, which actor and critic share. Unset it")
        return self
