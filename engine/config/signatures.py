"""A function's signature as its settings: `kwargs` from a config, held against its names, annotations and defaults."""

import inspect
import reprlib
import sys
from collections.abc import Callable, Collection, Mapping
from inspect import Parameter
from types import SimpleNamespace
from typing import Any, get_args, get_type_hints

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from engine.errors import ConfigError, did_you_mean

_NAMED = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


class Keywords:
    """The keywords that `function` takes after `positional` arguments. `key` is the part's, for messages."""

    def __init__(self, function: Callable[..., object], key: str, positional: Collection[str] = ()) -> None:
        self._function, self._key = function, key
        self._name = getattr(function, "__name__", type(function).__name__)
        try:
            signature = inspect.signature(function)
            taken = signature.bind_partial(*positional).arguments
        except (TypeError, ValueError) as error:
            call = f"({', '.join([*positional, f'**{key}.kwargs'])})"
            raise ConfigError(f"{key}: it is called with {call}, which {self._name} cannot take: {error}.") from None
        left = [each for each in signature.parameters.values() if each.name not in taken]
        self.parameters = {each.name: each for each in left if each.kind in _NAMED}
        self._takes_any = any(each.kind is Parameter.VAR_KEYWORD for each in left)

    def defaults(self) -> dict[str, object]:
        return {name: each.default for name, each in self.parameters.items() if each.default is not each.empty}

    def checked(self, kwargs: Mapping[str, object], supplied: Collection[str], strict: bool) -> dict[str, object]:
        """`kwargs` as the annotated types. Unless `strict`, they stay as they are, and only a non-number is refused."""
        own = [name for name in self.parameters if name not in supplied]
        for name in kwargs:
            if name in supplied and name in self.parameters:
                raise ConfigError(f"{self._key}.kwargs.{name}: Treadle hands {self._name} its {name}. Take this out.")
            if name not in own and not self._takes_any:
                known = f"Its settings are {', '.join(own)}." if own else "It has no settings."
                raise ConfigError(
                    f"{self._key}.kwargs.{name}: {self._name} takes no such keyword.{did_you_mean(str(name), own)} "
                    f"{known}"
                )
        for name in own:
            if name not in kwargs and self.parameters[name].default is Parameter.empty:
                offered = f", or name one of {', '.join(supplied)}, which Treadle supplies" if supplied else ""
                raise ConfigError(
                    f"{self._key}.kwargs.{name} is missing, and {self._name} has no default for it."
                    f"{did_you_mean(name, supplied)} Set it{offered}."
                )
        return {name: self._value(name, kwargs[name], strict) if name in own else kwargs[name] for name in kwargs}

    def refuse_wrong_types(self, kwargs: Mapping[str, object]) -> None:
        for name in kwargs.keys() & self.parameters.keys():
            self._value(name, kwargs[name], strict=True)

    def _value(self, name: str, value: object, strict: bool) -> object:
        parameter = self.parameters[name]
        annotation = self._annotation(parameter)
        is_default = isinstance(parameter.default, int | float | str | None) and repr(value) == repr(parameter.default)
        if is_default or (value is None and (annotation is None or not strict)):
            return value
        kind: Any = annotation or {int: int | float, float: float, bool: bool, str: str}.get(
            type(parameter.default), Any
        )
        if not strict:
            if kind in (int, float) and isinstance(value, str | list | Mapping):
                raise self._wrong(name, "should be a number", value)
            return value
        try:
            converted = TypeAdapter(kind).validate_python(value)
        except PydanticUserError:  # a class that YAML has no spelling for
            if isinstance(value, str) and inspect.isclass(kind):
                raise self._wrong(name, f"should be a {kind.__name__}, which text is not", value) from None
            return value
        except ValidationError as error:
            raise self._wrong(name, error.errors()[-1]["msg"].removeprefix("Value error, "), value) from None
        if isinstance(value, bool) and not isinstance(converted, bool) and bool not in get_args(kind):
            raise self._wrong(name, "should be a number", value)
        return converted

    def _annotation(self, parameter: Parameter) -> Any:
        if parameter.annotation is Parameter.empty:
            return None
        written = (
            self._function.__init__ if inspect.isclass(self._function) else self._function
        )  # maybe in a base's module
        module = sys.modules.get(getattr(written, "__module__", None) or self._function.__module__)
        holder = SimpleNamespace(__annotations__={"it": parameter.annotation})
        try:
            return get_type_hints(holder, vars(module) if module else {}, include_extras=True)["it"]
        except NameError:  # it is imported for type checkers alone
            return None

    def _wrong(self, name: str, problem: str, value: object) -> ConfigError:
        shown = self.parameters[name]
        if "Annotated[" in str(self._annotation(shown)):  # whose checks would print as objects
            shown = shown.replace(annotation=Parameter.empty)
        return ConfigError(
            f"{self._key}.kwargs.{name}: {problem.removeprefix('Input ')} (got {reprlib.repr(value)}). "
            f"{self._name} has `{shown}`."
        )
