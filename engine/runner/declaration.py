"""What a stage says about itself, so that a pipeline can be checked and drawn without running it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from engine.runner.context import Context
from engine.runner.marks import DeclaredMarks
from engine.runner.roles import Role

Middleware = Callable[[Context], Any]


@dataclass(frozen=True)
class Declaration:
    name: str
    roles: frozenset[Role] = frozenset()  # none: it runs in every process
    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()
    wire: Callable[..., None] | None = None
    arguments: Mapping[str, Any] = field(default_factory=dict)  # what the factory was called with
    factory: Callable[..., Middleware] | None = None
    requires: DeclaredMarks = ()
    forbids: DeclaredMarks = ()
    adds: DeclaredMarks = ()

    @property
    def marks(self) -> dict[str, DeclaredMarks]:
        """By the keyword of `@stage` that gave them."""
        return {"requires": self.requires, "forbids": self.forbids, "adds": self.adds}


class Void:
    """Stands in for a stage that has nothing to do in this process."""

    def __call__(self, ctx: Context) -> None:
        return None


def declaration_of(middleware: Middleware) -> Declaration | None:
    return getattr(middleware, "__stage__", None)


def name_of(middleware: Middleware) -> str:
    if given := getattr(middleware, "__stage_name__", None):  # by a config
        return str(given)
    if declaration := declaration_of(middleware):
        return declaration.name
    function = getattr(middleware, "func", middleware)  # see through functools.partial
    return getattr(function, "__name__", type(function).__name__)
