"""What a saved config may make this process import and call. A run folder can come from anyone."""

import importlib.util
import inspect
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from engine.config.bundles import IF_TRUSTED, Bundle
from engine.environ import changed_environment
from engine.errors import ConfigError
from engine.notices import log

PACKAGES = ("engine", "policies", "middleware", "treadle")

_current: ContextVar["TrustPolicy | None"] = ContextVar("treadle_caution", default=None)
Members = tuple[tuple[str, ...], ...]  # by any one tuple of these, an object shows that it is of some kind
ENVIRONMENTS: Members = (("reset", "step", "np_random"), ("reset", "step", "observe", "max_episode_steps"))


class TrustPolicy:
    """While this is active, nothing is imported from `run_dir`, and names in the config are announced and vetted."""

    def __init__(self, run_dir: Path, trusted: bool = False) -> None:
        self.run_dir, self.trusted = run_dir, trusted
        self._bundle = None if trusted else Bundle(run_dir)  # now, since a worker has not imported what the user has

    @contextmanager
    def active(self) -> Iterator[None]:
        inside = [(index, entry) for index, entry in enumerate(sys.path) if self.holds(entry)]
        sys.path[:] = [entry for entry in sys.path if not self.holds(entry)]
        outer = _current.set(self)
        try:
            with (
                changed_environment({"PYTHONSAFEPATH": "1"}),  # or a child Python would search its current folder
                self._bundle.closed() if self._bundle else nullcontext(),
            ):
                yield
        finally:
            _current.reset(outer)
            for index, entry in inside:
                sys.path.insert(index, entry)

    def holds(self, path: str | Path) -> bool:
        folder = self.run_dir.resolve()
        return Path(path).resolve().is_relative_to(folder) or Path(path).absolute().is_relative_to(folder)

    def before_import(self, module: str, setting: str) -> None:
        parts = module.split(".")
        if not self.trusted and (parts[0] in sys.stdlib_module_names or "__main__" in parts[1:]):
            raise ConfigError(f"{setting}: the run's config names '{module}', which is no place for it. {IF_TRUSTED}")
        if self._bundle and parts[0] not in sys.modules:  # by whatever name a link gives the folder
            self._bundle.check(importlib.util.find_spec(parts[0]))
        if module not in sys.modules and parts[0] not in PACKAGES:
            log.warning(f"Importing the module '{module}', which {setting} names in the config of {self.run_dir}.")
        for count in range(1, len(parts) + 1):  # looking for a submodule imports its parent, so outermost first
            name = ".".join(parts[:count])
            spec = None if name in sys.modules else importlib.util.find_spec(name)
            places = [spec.origin] * spec.has_location + list(spec.submodule_search_locations or ()) if spec else []
            if any(self.holds(str(place)) for place in places):
                raise ConfigError(
                    f"{setting}: '{module}' is inside the run folder, and nothing is imported from there. "
                    "Once you have read it, move it to the current folder."
                )

    def before_call(self, found: object, name: str, setting: str, members: Members) -> None:
        """With arguments of a stranger's choice, a library's function can do anything, as `torch:load` would."""
        is_maker = inspect.isclass(found) or inspect.isfunction(found)
        is_meant = is_maker and any(all(hasattr(found, member) for member in each) for each in members)
        is_meant |= getattr(found, "__module__", None) == "treadle.envs"  # which presets name
        if not (self.trusted or is_meant or _is_users_own(found)):
            raise ConfigError(
                f"{setting}: the run's config would call {name}, from an installed library, with arguments of its "
                f"choice. {IF_TRUSTED}"
            )

    def before_connecting(self, cluster: str | None) -> None:
        if cluster not in (None, "local", "auto") and not self.trusted:
            raise ConfigError(
                f"The run's config names the Ray at {cluster}, which could run code here. "
                f"Give run.cluster={cluster} again to use it, or run.cluster=null."
            )


def current_trust_policy() -> TrustPolicy | None:
    return _current.get()


def is_installed(path: str) -> bool:
    libraries = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    libraries += [str(Path(__file__).parents[2] / package) for package in PACKAGES]
    return any(Path(path).resolve().is_relative_to(Path(each).resolve()) for each in libraries)


def _is_users_own(thing: Any) -> bool:
    file = getattr(inspect.getmodule(inspect.unwrap(getattr(thing, "func", thing))), "__file__", None)
    return file is not None and "site-packages" not in Path(file).parts and not is_installed(file)
