"""The one mutable object that a task threads through its stages."""

from collections.abc import Callable, Mapping
from copy import copy
from typing import Any

from engine.errors import did_you_mean

COUNTERS = ("total_step", "env_step", "env_episode", "train_iter")
_ALWAYS_KEPT = frozenset({*COUNTERS, "_kept"})
_UNBUILT = "_unbuilt_"


class _BuiltOnRead:
    """A field that `set_lazy` may have left as plain columns."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, ctx: Any, owner: type) -> Any:
        if ctx is None:
            return self
        if (unbuilt := vars(ctx).pop(_UNBUILT + self._name, None)) is None:
            return None
        columns, build = unbuilt
        return vars(ctx).setdefault(self._name, build(columns))


class Context:
    """Stages read and write its fields. Each iteration starts with them reset, but for counters and kept fields.

    Keyword arguments add fields, with the value that they start from.
    """

    total_step: int = 0  # iterations finished
    env_step: int = 0
    env_episode: int = 0
    train_iter: int = 0  # updates made
    trajectories: Any = _BuiltOnRead()
    episodes: Any = None
    gradients: Any = None
    train_data: Any = _BuiltOnRead()
    other_agents: Any = None  # in `for_policy`: from the times and streams of its rows to the other agents' rows
    train_output: Any = None
    eval_value: float | None = None
    collect_kwargs: Mapping[str, Any] | None = None

    def __init__(self, **fields: Any) -> None:
        vars(self).update(fields)

    def keep(self, *names: str) -> None:
        """Let these fields last from one iteration to the next, from now on."""
        for name in names:
            getattr(self, name, None)  # which builds it
        vars(self)["_kept"] = {*self.kept, *names}

    def log(self, name: str, value: float) -> None:
        """Report a number. The logging stages average each name's values."""
        self.metrics.setdefault(name, []).append(float(value))

    @property
    def kept(self) -> set[str]:
        return vars(self).get("_kept", set())

    @property
    def metrics(self) -> dict[str, list[float]]:
        """What was logged in this iteration."""
        return vars(self).setdefault("_metrics", {})

    def __getattr__(self, name: str) -> Any:
        known = [field for field in dir(self) if not field.startswith("_")]
        raise AttributeError(
            f"The context has no field '{name}'.{did_you_mean(name, known)} Fields are reset each iteration unless "
            f"named in ctx.keep(); give one a starting value with task.start(ctx=Context({name}=...))."
        )


def set_lazy(ctx: Context, name: str, columns: Any, build: Callable[[Any], Any]) -> None:
    """Set a field to `build(columns)`, but put that off until it is read. A stage that can `peek` saves the work."""
    fields = vars(ctx)
    if type(getattr(type(ctx), name, None)) is not _BuiltOnRead or name in fields.get("_kept", ()):
        fields[name] = build(columns)
    else:
        fields.pop(name, None)
        fields[_UNBUILT + name] = columns, build


def replace_unbuilt(ctx: Context, name: str, columns: Any, build: Callable[[Any], Any]) -> None:
    """As `set_lazy`, but a field that nothing has read yet is built as it would have been."""
    unbuilt = None if name in vars(ctx) else vars(ctx).get(_UNBUILT + name)
    set_lazy(ctx, name, columns, build if unbuilt is None else unbuilt[1])


def peek(ctx: Context, name: str) -> Any:
    """A field's value, or the columns that it would be built from."""
    fields = vars(ctx)
    unbuilt = None if name in fields else fields.get(_UNBUILT + name)
    return getattr(ctx, name) if unbuilt is None else unbuilt[0]


def own_fields(ctx: Context) -> dict[str, Any]:
    """The fields that the user gave this context or its class, beside the standard ones."""
    names = {name for name in dir(ctx) if not name.startswith("_")} - set(dir(Context))
    return {name: getattr(ctx, name) for name in names}


def renew(ctx: Context, initial: Mapping[str, Any]) -> None:
    """Put every field back to its `initial` value, but for counters and kept fields."""
    fields = vars(ctx)
    lasting = _ALWAYS_KEPT.union(fields.get("_kept", ()))
    for name in fields.keys() - lasting:
        del fields[name]
    for name in initial.keys() - fields.keys():
        fields[name] = fresh(initial[name])


def fresh(value: Any) -> Any:
    """A copy of a container, so that filling it in one iteration leaves nothing for the next."""
    return copy(value) if isinstance(value, list | dict | set) else value
