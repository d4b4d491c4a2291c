"""Installed packages that register an id only once they are imported."""

import importlib
from importlib.metadata import entry_points
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from engine.config import imports
from engine.errors import ConfigError, did_you_mean
from engine.extras import import_extra

_PACKAGES = {"ALE": "ale-py", "MinAtar": "MinAtar"}  # by namespace


def register_installed(spec_id: str) -> None:
    """For an id that Gymnasium does not know. Since 1.0 it no longer loads the plugins that packages declare."""
    namespace = spec_id.rpartition("/")[0]
    try:
        if namespace in ("", "ALE") and find_spec("ale_py"):  # its older ids, such as PongNoFrameskip-v4, have none
            importlib.import_module("ale_py")
        for plugin in entry_points(group="gymnasium.envs", name=namespace):
            plugin.load()()
    except ImportError as error:
        raise ConfigError(f"env.id: the package that registers '{spec_id}' cannot be imported: {error}") from error


def install_hint(spec_id: str) -> str:
    package = _PACKAGES.get("ALE" if "NoFrameskip-v" in spec_id else spec_id.rpartition("/")[0])
    return f" If {package} is not installed, run: pip install {package}" if package else ""


def registered_game(pettingzoo: ModuleType, source: str) -> tuple[str, Any]:
    """The arguments of `pettingzoo.make` for `ID` or `module:ID`. A game that can be parallel is."""
    if not hasattr(pettingzoo, "parallel_registry"):
        raise ConfigError(
            f"env.id: this PettingZoo has no registry to find '{source}' in. Upgrade it, or give a module."
        )
    module, _, name = source.rpartition(":")
    if module:
        imports.import_module(module, "env.id")
    elif name.startswith("mpe/"):
        import_extra("mpe2", f"env.id={source}", "pettingzoo")
    unknown = importlib.import_module("pettingzoo.env_registry.exceptions").PettingZooRegistryError
    for kind in ("parallel", "aec"):
        try:
            return kind, pettingzoo.spec(kind, name)
        except unknown:
            continue
    hint = did_you_mean(name, [*pettingzoo.aec_registry, *pettingzoo.parallel_registry])
    raise ConfigError(f"env.id: PettingZoo has no '{name}'.{hint} Use a registered id, or give a module.")
