"""The user's own code, named in a config as `module:Name`."""

import gc
import importlib
import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from engine.bundles import UntrustedImportError
from engine.errors import ConfigError, did_you_mean
from engine.trust import PACKAGES, current_caution

# Objects handed over from Python, such as lambdas, which no import could find.
_handed_over: dict[str, Any] = {}


@contextmanager
def loading_for_good() -> Iterator[None]:
    """For a process of our own. Looking for garbage in torch's modules takes a third of the time to start and end."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def name_of(thing: Any) -> str:
    """A `module:Name` for an object, which `resolve` turns back into it in this process."""
    named = thing if hasattr(thing, "__qualname__") else type(thing)
    name = f"{named.__module__}:{named.__qualname__}"
    while _handed_over.setdefault(name, thing) is not thing:
        name += "'"
    return name


def handed_over(names: Iterable[Any]) -> dict[str, Any]:
    """The objects behind those of `names` that `name_of` gave, for `hand_over` in another process."""
    return {name: _handed_over[name] for name in names if isinstance(name, str) and name in _handed_over}


def hand_over(objects: Mapping[str, Any]) -> None:
    _handed_over.update(objects)


def resolve(name: str, setting: str) -> Any:
    """The object that `module:Name` stands for. `setting` is the config key, for messages."""
    found = find(name, setting)
    if found is None:
        module, _, attribute = name.partition(":")
        hint = did_you_mean(attribute, dir(sys.modules[module]))
        raise ConfigError(f"{setting}: module '{module}' has no '{attribute}'.{hint}")
    return found


def find(name: str, setting: str) -> Any | None:
    """Like `resolve`, but None if the module has no such attribute."""
    if name in _handed_over:
        return _handed_over[name]
    module, _, attribute = name.partition(":")
    if "<" in attribute or (module == "__main__" and not hasattr(sys.modules[module], attribute) and "-v" not in name):
        raise ConfigError(
            f"{setting}: '{name}' was defined in a script or a function, so it cannot be imported. "
            f"Move it to the top level of a module, and name that in {setting}."
        )
    found = getattr(import_module(module, setting), attribute, None)
    if found is not None and (caution := current_caution()):
        caution.before_call(found, name, setting)
    return found


def import_module(module: str, setting: str) -> ModuleType:
    if not all(part.isidentifier() for part in module.split(".")):
        raise ConfigError(f"{setting}: '{module}' is not a module name. Write module:Name, with no path.")
    folder, caution = Path.cwd(), current_caution()
    if str(folder) not in sys.path and not (caution and caution.holds(folder)):
        sys.path.append(str(folder))
    importlib.invalidate_caches()
    package = module.partition(".")[0]
    if clash := _clash(folder, [package] if package in PACKAGES else []):
        raise ConfigError(f"{setting}: {clash}")
    try:
        if caution:
            caution.before_import(module, setting)
        return importlib.import_module(module)
    except UntrustedImportError as error:
        raise ConfigError(f"{setting} names '{module}'. {error}") from None
    except ImportError as error:
        fix = _clash(folder, PACKAGES) or "Put the module in the current folder, or install it and what it needs."
        raise ConfigError(f"{setting}: cannot import '{module}' ({error}). {fix}") from error


def _clash(folder: Path, packages: list[str] | tuple[str, ...]) -> str | None:
    if folder == Path(__file__).parents[1]:
        return None
    for package in packages:
        for path in (folder / f"{package}.py", folder / package / "__init__.py"):
            if path.is_file():
                return f"Your {path} has the same name as Treadle's package '{package}'. Rename it."
    return None


def takes(function: Any, *arguments: Any) -> bool:
    """Whether a user's function can be called with these."""
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        return False
    except ValueError:  # compiled code may not say
        pass
    return True
