"""The user's own code, named in a config as `module:Name`."""

import gc
import importlib
import inspect
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from engine.config.bundles import UntrustedImportError
from engine.config.trust import ENVIRONMENTS, PACKAGES, Members, current_trust_policy, is_installed
from engine.errors import ConfigError, TreadleError, did_you_mean

# Objects handed over from Python, such as lambdas, which no import could find.
_registered: dict[str, Any] = {}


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
    """A `module:Name` for an object, which `resolve` turns back into it in this process.

    A second object of one name, as from a notebook cell that is run again, gets a prime. A new process ignores that.
    """
    for name, known in list(_registered.items()):
        if known is thing:
            return name
    named = thing if hasattr(thing, "__qualname__") else type(thing)
    name = _name_of_class(thing) if isinstance(thing, type) else f"{named.__module__}:{named.__qualname__}"
    while _registered.setdefault(name, thing) is not thing:
        name += "'"
    return name


def _name_of_class(kind: type) -> str:
    """One that a function made, as `build_policy` does, claims that function's module, and is found in another."""
    module, name = kind.__module__, kind.__qualname__
    if "<" in name or _attribute(sys.modules.get(module), name) is kind:
        return f"{module}:{name}"
    package = module.partition(".")[0]
    if package in PACKAGES and getattr(sys.modules[package], name, None) is kind:
        return f"{package}:{name}"
    holders = [
        (holder, variable)
        for holder, loaded in list(sys.modules.items())
        if type(loaded) is ModuleType
        for variable, value in list(vars(loaded).items())
        if value is kind and (variable == name or variable[0].isupper())  # and not a loop's variable
    ]
    if holders:  # of equals the first, since a module is listed before those that import it
        return ":".join(min(holders, key=lambda each: (each[0].startswith("__"), each[1] != name)))
    return f"{module}:<locals>.{name}" if package in PACKAGES else f"{module}:{name}"


def _attribute(module: ModuleType | None, dotted: str) -> Any | None:
    return reduce(lambda holder, name: getattr(holder, name, None), dotted.split("."), module)


def registered_objects(names: Iterable[Any]) -> dict[str, Any]:
    """The objects behind those of `names` that `name_of` gave, for `register_objects` in another process."""
    return {name: _registered[name] for name in names if isinstance(name, str) and name in _registered}


def register_objects(objects: Mapping[str, Any]) -> None:
    _registered.update(objects)


def resolve(name: str, setting: str, members: Members | None = ENVIRONMENTS) -> Any:
    """The object that `module:Name` stands for. `setting` is the config key, for messages.

    A stranger's config may name a library's object only if it has these `members`. None lifts that limit.
    """
    found = find(name, setting, members)
    if found is None:
        module, _, attribute = name.partition(":")
        hint = did_you_mean(attribute, dir(sys.modules[module]))
        raise ConfigError(f"{setting}: module '{module}' has no '{attribute}'.{hint}")
    return found


def find(name: str, setting: str, members: Members | None = ENVIRONMENTS) -> Any | None:
    """Like `resolve`, but None if the module has no such attribute."""
    if name in _registered:
        return _registered[name]
    module, _, attribute = name.rstrip("'").partition(":")
    not_in_script = module == "__main__" and _attribute(sys.modules[module], attribute) is None and "-v" not in name
    if "<" in attribute or not_in_script:
        raise ConfigError(
            f"{setting}: '{name}' was defined in a script or a function, so it cannot be imported. "
            f"Move it to the top level of a module, and name that in {setting}."
        )
    found = _attribute(import_module(module, setting), attribute)
    if found is not None and members is not None and (trust_policy := current_trust_policy()):
        trust_policy.before_call(found, name, setting, members)
    return found


def import_module(module: str, setting: str) -> ModuleType:
    if not all(part.isidentifier() for part in module.split(".")):
        raise ConfigError(f"{setting}: '{module}' is not a module name. Write module:Name, with no path.")
    folder, trust_policy = Path.cwd(), current_trust_policy()
    if str(folder) not in sys.path and not (trust_policy and trust_policy.holds(folder)):
        sys.path.append(str(folder))
    importlib.invalidate_caches()
    package = module.partition(".")[0]
    if clash := _clash(folder, [package] if package in PACKAGES else []):
        raise ConfigError(f"{setting}: {clash}")
    try:
        if trust_policy:
            trust_policy.before_import(module, setting)
        return importlib.import_module(module)
    except UntrustedImportError as error:
        raise ConfigError(f"{setting} names '{module}'. {error}") from None
    except ImportError as error:
        fix = _clash(folder, PACKAGES) or "Put the module in the current folder, or install it and what it needs."
        raise ConfigError(f"{setting}: cannot import '{module}' ({error}). {fix}") from error
    except TreadleError:
        raise
    except Exception as error:
        raise ConfigError(f"{setting}: cannot import '{module}', {where_raised(error)}: {error!r}. Mend it.") from error


def where_raised(error: Exception) -> str:
    """The innermost line that is the user's own."""
    if isinstance(error, SyntaxError):
        return f"at line {error.lineno} of {error.filename}"
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((each for each in reversed(frames) if not is_installed(each.filename)), frames[-1])
    return f"at line {frame.lineno} of {frame.filename}"


def search_beside(config: Path, names: Iterable[str]) -> None:
    """Let a config file name a module in its own folder. One in the current folder comes first."""
    folder, modules = config.absolute().parent, {name.partition(":")[0] for name in names if ":" in name}
    if any(module.isidentifier() and (folder / f"{module}.py").is_file() for module in modules):
        sys.path.extend(each for each in dict.fromkeys(map(str, [Path.cwd(), folder])) if each not in sys.path)


def _clash(folder: Path, packages: list[str] | tuple[str, ...]) -> str | None:
    if folder == Path(__file__).parents[2]:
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
