"""The folders around a run. Whoever sent the run may have sent one of them, with code that Python would import."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from engine.errors import ConfigError

IF_TRUSTED = "If you trust this run, pass --trust, or trust=True from Python."


class UntrustedImportError(ConfigError, ImportError):
    """An ImportError too, so that a library which only tries for a package of that name goes on without it."""


class Bundle:
    """The folders around a run or its config, but for the user's own: those they work in or have imported."""

    def __init__(self, inside: Path) -> None:
        modules = [each for each in list(sys.modules.values()) if type(each) is ModuleType]
        packages = [spec for each in modules if (spec := vars(each).get("__spec__"))]
        around, here = inside.resolve().parents, Path.cwd().resolve()
        names = {folder.name for folder in around}
        imported = {place for spec in packages if spec.name.rpartition(".")[2] in names for place in _places(spec)}
        self._folders = [folder for folder in around if not here.is_relative_to(folder) and folder not in imported]

    @contextmanager
    def closed(self) -> Iterator[None]:
        """No import inside goes into these folders, whether a config asks for it or a library does."""
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> None:
        """Python asks this before each import. It finds nothing itself, and only refuses."""
        if any(name.rpartition(".")[2].casefold() == folder.name.casefold() for folder in self._folders):
            self.check(PathFinder.find_spec(name, path))

    def check(self, spec: ModuleSpec | None) -> None:
        for place in _places(spec) if spec else ():
            if place in self._folders:
                raise UntrustedImportError(
                    f"The folder {place} holds the run, so the code in it may have come with it, and is not "
                    f"imported. {IF_TRUSTED}"
                )


def _places(spec: ModuleSpec) -> list[Path]:
    return [Path(place).resolve() for place in spec.submodule_search_locations or ()]
