"""A model's spaces, from the text that is saved beside their pickles."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
from gymnasium import Space, spaces

from engine.errors import ConfigError

_KINDS = ("Box", "Discrete", "MultiDiscrete", "MultiBinary")
_PART = re.compile(rf"""['"]([^'"]*)['"][:,] ({"|".join(_KINDS)})\(""")
_NUMBER = re.compile(r"[-+]?(?:inf|\d+\.?\d*(?:e[-+]?\d+)?)")


@dataclass(frozen=True)
class SavedSpace:
    kind: str
    shape: tuple[int, ...] = ()  # of a Box or a MultiBinary
    counts: tuple[int, ...] = ()  # of a Discrete's or a MultiDiscrete's choices
    holds_bytes: bool = False
    bounds: tuple[np.ndarray, np.ndarray] | None = None  # flat; NumPy leaves out the middle of a long array's text

    @classmethod
    def like(cls, space: Space) -> Self:
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
            return cls("Discrete" if isinstance(space, spaces.Discrete) else "MultiDiscrete", counts=tuple(counts))
        if isinstance(space, spaces.Box):
            return cls("Box", space.shape, (), space.dtype == np.uint8, (space.low.ravel(), space.high.ravel()))
        return cls(type(space).__name__, space.shape or ())

    @property
    def holds_pixels(self) -> bool:
        """To Stable-Baselines3, these are an image if they have three axes."""
        return self.holds_bytes and self.has_bounds(np.zeros(1), np.full(1, 255))

    def has_form_of(self, other: "SavedSpace") -> bool:
        return (self.kind, self.shape, self.counts) == (other.kind, other.shape, other.counts)

    def has_bounds(self, low: np.ndarray, high: np.ndarray) -> bool:
        """True too if they are not known."""
        pairs = zip(self.bounds or (), (low, high), strict=False)
        return all(np.allclose(own, other.ravel(), rtol=1e-5, atol=1e-7) for own, other in pairs)

    def __str__(self) -> str:
        return f"{self.kind}({list(self.counts or self.shape)}{', uint8' * self.holds_bytes})"


def saved_parts(name: str, attributes: Mapping[str, object]) -> dict[str | None, SavedSpace]:
    """A Dict's spaces by key, in the order in which the model joins them, or the one space under None."""
    kind = str(attributes.get(":type:")).removesuffix("'>").rpartition(".")[2]
    try:
        if kind in _KINDS:
            return {None: _from_attributes(kind, attributes)}
        _, *found = _PART.split(str(attributes.get("spaces")))
        if kind == "Dict" and found:
            return {found[at]: _from_text(*found[at + 1 : at + 3]) for at in range(0, len(found), 3)}
    except (IndexError, KeyError, OverflowError):
        pass
    raise ConfigError(f"The model's {name} ({kind}) cannot be read. It should be a {', '.join(_KINDS)} or Dict.")


def numbers_in(text: object) -> np.ndarray:
    """Those in an array's text, flat."""
    return np.array(_NUMBER.findall(str(text)), np.float64)


def _whole(text: object) -> tuple[int, ...]:
    return tuple(int(each) for each in numbers_in(text))


def _from_attributes(kind: str, saved: Mapping[str, object]) -> SavedSpace:
    if kind.endswith("Discrete"):
        return SavedSpace(kind, counts=_whole(saved["n" if kind == "Discrete" else "nvec"]))
    shape = _whole(saved["_shape" if "_shape" in saved else "shape"])
    if kind == "MultiBinary":
        return SavedSpace(kind, shape)
    low, high = numbers_in(saved["low"]), numbers_in(saved["high"])
    is_whole = len(low) == len(high) == math.prod(shape)
    return SavedSpace(kind, shape, (), saved["dtype"] == "uint8", (low, high) if is_whole else None)


def _from_text(kind: str, text: str) -> SavedSpace:
    """`text` begins with what is between the brackets of the space's own."""
    if kind == "Box":
        shape, dtype = re.findall(r"\(([\d, ]*)\), (\w+)\)", text)[0]
        return SavedSpace(kind, _whole(shape), holds_bytes=dtype == "uint8")
    numbers = _whole(re.split(r"\)|start=|dtype=", text)[0])
    return SavedSpace(kind, numbers) if kind == "MultiBinary" else SavedSpace(kind, counts=numbers)
