"""The optimiser's settings: the group `policy.learn.optimizer`."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from engine.config.types import Fraction, NonNegative, Positive, Settings

Decay = Annotated[Fraction, Field(lt=1)]

_ADAMS = ("adam", "adamw", "radam")
_READ_BY = {"betas": _ADAMS, "eps": (*_ADAMS, "rmsprop"), "momentum": ("rmsprop", "sgd"), "alpha": ("rmsprop",)}


class OptimizerSettings(Settings):
    """The names are those of `torch.optim`, and null stands for its default."""

    fixed_on_resume = ("policy.learn.optimizer.type",)

    type: Literal["adam", "adamw", "radam", "rmsprop", "sgd"] = "adam"
    betas: tuple[Decay, Decay] | None = None
    eps: Positive | None = None
    weight_decay: NonNegative | None = None
    momentum: Decay | None = None
    alpha: Decay | None = None

    @property
    def is_an_adam(self) -> bool:
        return self.type in _ADAMS

    @field_validator("betas", mode="before")
    @classmethod
    def _is_a_pair(cls, given: object) -> object:
        if given is not None and not (isinstance(given, list | tuple) and len(given) == 2):
            raise ValueError("should be two numbers, such as [0.9, 0.999]")
        return given

    def refuse_unread(self) -> None:
        """For a validator of the group around this one, since `with_defaults` checks these keys one at a time."""
        for name, readers in _READ_BY.items():
            if getattr(self, name) is not None and self.type not in readers:
                raise ValueError(
                    f"optimizer.{name} has no effect with optimizer.type={self.type}. "
                    f"Unset it, or use {' or '.join(readers)}"
                )
