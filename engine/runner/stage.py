"""The `@stage` decorator."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, TypeVar

from engine.errors import WiringError
from engine.runner.context import Context
from engine.runner.declaration import Declaration, Void
from engine.runner.marks import DeclaredMarks, check_known, marks_of
from engine.runner.roles import Role
from engine.runner.task import task

Factory = TypeVar("Factory", bound=Callable[..., Any])

_left_out: ContextVar[frozenset[str]] = ContextVar("treadle_left_out", default=frozenset())


def stage(
    *,
    roles: Iterable[Role | str] = (),
    reads: Iterable[str] = (),
    writes: Iterable[str] = (),
    requires: DeclaredMarks = (),
    forbids: DeclaredMarks = (),
    adds: DeclaredMarks = (),
    wire: Callable[..., None] | None = None,
) -> Callable[[Factory], Factory]:
    """Declare a middleware factory, class or function of `ctx`: where it runs, and which context fields it uses.

    In a process with none of the `roles` the factory is not run, and the call returns a void stage that keeps the
    declaration.

    The wiring check refuses the stage unless the batch that it reads has each `Mark` that it `requires`, and none that
    it `forbids`. A mark that it `adds` brings the rules that hold for built-in stages which do the same. `wire` is for
    Treadle's own containers and exchangers: it is called as `wire(wiring, arguments)` during the check.
    """
    template = Declaration("", frozenset(map(Role, _listed(roles))), _listed(reads), _listed(writes), wire)
    template = replace(template, requires=_lasting(requires), forbids=_lasting(forbids), adds=_lasting(adds))

    def decorate(factory: Any) -> Any:
        _check_marks(template, factory)
        if inspect.isfunction(factory) and list(inspect.signature(factory).parameters)[:1] == ["ctx"]:
            vars(factory)["__stage__"] = replace(template, name=factory.__name__)  # it is the stage itself
            return factory
        declared = _declare_class(factory, template) if inspect.isclass(factory) else _declare(factory, template)
        declared.__stage_factory__ = template
        return declared

    return decorate


@contextmanager
def leaving_out(names: Iterable[str]) -> Iterator[None]:
    """Inside, the factories with these names give void stages, so that a stage which is replaced is never built."""
    outer = _left_out.set(_left_out.get() | set(names))
    try:
        yield
    finally:
        _left_out.reset(outer)


def _listed(names: Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _lasting(marks: DeclaredMarks) -> DeclaredMarks:
    """A generator could be read only once."""
    return marks if callable(marks) else marks_of(marks, {})


def _check_marks(template: Declaration, factory: Callable[..., Any]) -> None:
    for keyword, marks in template.marks.items():
        if not callable(marks):
            check_known(marks_of(marks, {}), keyword, factory.__name__)
        elif unknown := inspect.signature(marks).parameters.keys() - inspect.signature(factory).parameters.keys():
            name = factory.__name__
            raise WiringError(f"{name}'s `{keyword}` takes {min(unknown)}. Give it only parameters of {name}.", name)


def _runs_here(template: Declaration, name: str) -> bool:
    if name in _left_out.get():
        return False
    return not template.roles or any(task.has_role(role) for role in template.roles)


def _arguments(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    bound = inspect.signature(function).bind_partial(*args, **kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)


def _declare(factory: Callable[..., Any], template: Declaration) -> Any:
    name = factory.__name__

    @functools.wraps(factory)
    def build(*args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], Context):
            raise WiringError(f"{name} is a stage factory, but it was given the context. Use {name}(...) as the stage.")
        middleware = factory(*args, **kwargs) if _runs_here(template, name) else Void()
        if not callable(middleware):
            raise WiringError(f"{name} returned {middleware!r}. A stage factory must return a callable of ctx.")
        if inspect.isroutine(middleware) or not hasattr(middleware, "__dict__"):
            # The same function may serve several stages, so the declaration goes on a wrapper.
            middleware = functools.update_wrapper(functools.partial(middleware), middleware)
        vars(middleware).pop("__stage_factory__", None)
        arguments = _arguments(factory, args, kwargs)
        vars(middleware)["__stage__"] = replace(template, name=name, arguments=arguments, factory=build)
        return middleware

    return build


def _declare_class(cls: Any, template: Declaration) -> Any:
    def new(kind: Any, *args: Any, **kwargs: Any) -> Any:
        # A Void is no instance of the class, so Python does not go on to __init__.
        middleware = object.__new__(kind) if _runs_here(template, kind.__name__) else Void()
        arguments = _arguments(functools.partial(kind.__init__, None), args, kwargs)
        vars(middleware)["__stage__"] = replace(template, name=kind.__name__, arguments=arguments, factory=kind)
        return middleware

    vars(new)["__wrapped__"] = cls.__init__  # so that the class keeps its signature
    cls.__new__ = staticmethod(new)
    return cls
