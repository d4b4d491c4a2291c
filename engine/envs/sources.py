"""From `env.id` to a function that builds one environment."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import redirect_stderr
from functools import partial
from io import StringIO
from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorEnv

from engine.config import imports
from engine.envs.arguments import call_with_arrays
from engine.envs.batched import as_vector_if_batched
from engine.envs.registries import install_hint, register_installed
from engine.envs.tensor.contract import TensorEnv
from engine.errors import ConfigError
from engine.extras import import_extra, install_command

EnvFactory = Callable[[], gym.Env | VectorEnv]

_SIMULATORS = {"gymnasium.envs.box2d.": "box2d", "gymnasium.envs.mujoco.": "mujoco"}
_ROBOTICS = "gymnasium_robotics"
_ROBOTICS_FAMILIES = ("Fetch", "HandReach", "HandManipulate", "PointMaze_", "AntMaze_", "AdroitHand", "FrankaKitchen")


def env_factory(source: Any, kwargs: Mapping[str, Any], count: int) -> EnvFactory:
    """`source` is a Gymnasium id, `module:Id-v0`, `module:callable` or a callable."""
    if isinstance(source, str):
        name = source
        if _needs_robotics(name):
            with redirect_stderr(StringIO()):  # it prints its release notes
                import_extra(_ROBOTICS, f"env.id={name}", "robotics")  # which registers its ids
        elif name.removeprefix("minigrid:").startswith("MiniGrid-"):
            import_extra("minigrid", f"env.id={name}", "minigrid")
        found = imports.find(source, "env.id") if ":" in source else None
        spec_id = source.rpartition(":")[2]
        if not callable(found) or spec_id in gym.registry:
            # A subprocess gets the whole spec, since the module that registered the id may be unknown there.
            spec = _spec(name, spec_id)
            make = _make_robot if str(spec.entry_point).startswith(_ROBOTICS) else _make
            return partial(_build, name, partial(call_with_arrays, make, spec, **kwargs))
        source = found
    else:
        name = getattr(source, "__name__", repr(source))
    if not callable(source):
        raise ConfigError(
            f"Cannot build environments from {source!r}. Give a Gymnasium id, or a function that makes one "
            "environment, such as `lambda: gym.make(...)`."
        )
    if "num_envs" in inspect.signature(source).parameters:
        kwargs = {"num_envs": count, **kwargs}
    return partial(_build, name, partial(call_with_arrays, source, **kwargs))


def _needs_robotics(name: str) -> bool:
    module, _, spec_id = name.rpartition(":")
    return module == _ROBOTICS or (not module and not _is_known(spec_id) and spec_id.startswith(_ROBOTICS_FAMILIES))


def _is_known(spec_id: str) -> bool:
    return any(spec_id in (spec.id, spec.id.rpartition("-v")[0]) for spec in gym.registry.values())


def _spec(name: str, spec_id: str) -> gym.envs.registration.EnvSpec:
    if not _is_known(spec_id):
        register_installed(spec_id)
    versions = [spec for spec in gym.registry.values() if spec.id.rpartition("-v")[0] == spec_id]
    if spec_id not in gym.registry and versions:
        return max(versions, key=lambda spec: spec.version or 0)
    try:
        return gym.spec(spec_id)
    except gym.error.Error as error:
        raise ConfigError(
            f"env.id: unknown environment '{name}'. {error} Give a registered Gymnasium id, or module:Id-v0 "
            f"for one that your own module registers.{install_hint(spec_id)}"
        ) from None


def _make(spec: gym.envs.registration.EnvSpec, /, **kwargs: Any) -> gym.Env:
    try:
        return gym.make(spec, **kwargs)
    except (gym.error.DependencyNotInstalled, ImportError) as error:
        for package, extra in _SIMULATORS.items():
            if str(spec.entry_point).startswith(package):
                raise ConfigError(
                    f"env.id={spec.id} needs the extra {extra} ({error.__cause__ or error}). "
                    f"Run: {install_command(extra)}"
                ) from None
        raise


def _make_robot(spec: gym.envs.registration.EnvSpec, /, **kwargs: Any) -> gym.Env:
    try:
        return gym.make(spec, **kwargs)
    except AssertionError as error:
        raise ConfigError(
            f"env.id: building '{spec.id}' raised {error!r}, as it does on a MuJoCo that is too new. "
            f"Check env.kwargs, or run: {install_command('robotics')}"
        ) from error


def _build(name: str, make: Callable[[], Any]) -> gym.Env | VectorEnv:
    try:
        env = make()
    except (gym.error.Error, ImportError) as error:
        raise ConfigError(f"env.id: cannot build '{name}': {error}") from error
    except TypeError as error:
        raise ConfigError(f"env.id: cannot build '{name}': {error}. Check env.kwargs.") from error
    if isinstance(env, TensorEnv):
        raise ConfigError(f"env.id: '{name}' is a tensor environment. Set env.type=tensor.")
    if not isinstance(env, gym.Env | VectorEnv):
        raise ConfigError(f"env.id: '{name}' gave {env!r}, which is not a Gymnasium Env or VectorEnv.")
    return as_vector_if_batched(env)
