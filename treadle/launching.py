"""Running a script's `main()`, or any function, in roles."""

import importlib.util
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import cloudpickle
import gymnasium as gym

from engine.checkpoint.run_folder import CONFIG_FILE, locate, saved_config
from engine.config import imports
from engine.config.documents import texts_in
from engine.config.schema import RunSettings, setting
from engine.distributed.driver import Driver
from engine.errors import ConfigError
from engine.runner.launch import Launch, current_launch


def run(
    script: str | PathLike[str] | Callable[[], Any],
    *arguments: str,
    collectors: int | None = None,
    evaluators: int | None = None,
    learners: int | None = None,
    cluster: str | None = None,
    out: str | PathLike[str] | None = None,
    resume: str | PathLike[str] | None = None,
) -> Any:
    """Call a script's `main()`, or a function, here as the lead learner and in a process for each other role.

    The keywords take the place of the `run` settings of the task's config. A script sees `arguments` in `sys.argv`.
    With `resume`, the numbers of processes are by default those of that run. Returns what the function returns here.
    """
    given = {"collectors": collectors, "evaluators": evaluators, "learners": learners, "cluster": cluster}
    settings = {name: value for name, value in given.items() if value is not None}
    if resume is not None and ((folder := locate(resume)[0]) / CONFIG_FILE).exists():
        saved = saved_config(folder)
        counts = {name: setting(saved, f"run.{name}", None) for name in ("collectors", "evaluators", "learners")}
        settings = {name: count for name, count in counts.items() if count is not None} | settings
    RunSettings.check(settings, "run")
    launch = Launch(run=settings, out=None if out is None else Path(out).absolute())
    launch.resume = None if resume is None else Path(resume).absolute()
    if callable(script):
        if arguments:
            raise ConfigError("Arguments are for a script's sys.argv. Bind a function's with functools.partial.")
        main, launch.lead = script, _lead_calling(script)
    else:
        main = Script(Path(script).resolve(), arguments)
        launch.lead, launch.script = partial(Driver, lambda cfg: cloudpickle.dumps(main)), main.path
    with launch.active():
        result = main()
    if not launch.used:
        raise ConfigError("No task was run. main() should build one in `with task.start(cfg):`, and call task.run().")
    return result


@contextmanager
def roles_calling(function: Callable[[], Any]) -> Iterator[None]:
    """If a task inside has several roles, its other processes call `function`. An outer `run` sets their number."""
    outer = current_launch()
    outer.used = True
    with replace(outer, lead=_lead_calling(function), used=False, is_recipe=outer.script is None).active():
        yield


def _lead_calling(function: Callable[[], Any]) -> Callable[[RunSettings, Launch], Driver]:
    return partial(Driver, partial(pickled_function, function))


class Script:
    """A file with a `main()`."""

    def __init__(self, path: Path, arguments: Sequence[str]) -> None:
        if not path.is_file() or path.suffix != ".py":
            raise ConfigError(f"{path} is not a Python script. For a preset or a YAML file, use `treadle train`.")
        self.path, self._arguments = path, list(arguments)

    def __call__(self) -> Any:
        launch = current_launch()
        path = (launch.script or self.path).absolute()  # on another machine, its copy there
        saved = sys.argv, sys.path[:]
        sys.argv = [str(path), *self._arguments]
        sys.path.insert(0, str(path.parent))
        name = path.stem if path.stem.isidentifier() and path.stem not in sys.modules else "treadle_script"
        try:
            with Launch(importing=path).active():
                main = getattr(_import(name, path), "main", None)
            if not callable(main):
                raise ConfigError(f"{path} has no main(). Put the code that builds and runs the task in one.")
            return main()
        finally:
            sys.argv, sys.path[:] = saved
            sys.modules.pop(name, None)


def _import(name: str, path: Path) -> Any:
    spec: Any = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    cloudpickle.register_pickle_by_value(module)  # no other process could import it by this name
    spec.loader.exec_module(module)
    return module


def pickled_function(function: Callable[[], Any], cfg: Mapping[str, Any] | None) -> bytes:
    """`function`, with what the config names and only this process knows: objects, and a registered environment."""
    objects, specs = imports.registered_objects(texts_in(cfg)), _env_specs(setting(cfg or {}, "env.id", None))
    try:
        return cloudpickle.dumps(partial(_call, function, objects, specs))
    except Exception as error:
        raise ConfigError(
            f"Cannot send the run's code to its other processes: {error}. Have each function build what it needs, "
            "rather than hold an open file, a lock or a running environment."
        ) from None


def _env_specs(env_id: Any) -> list[Any]:
    specs: list[Any] = [spec for spec in gym.registry.values() if env_id in (spec.id, spec.id.rpartition("-v")[0])]
    return [
        replace(spec, entry_point=gym.envs.registration.load_env_creator(str(spec.entry_point)))
        if str(spec.entry_point).startswith("__main__:")
        else spec
        for spec in specs
    ]


def _call(function: Callable[[], Any], objects: Mapping[str, Any], specs: Sequence[Any]) -> None:
    imports.register_objects(objects)
    for spec in specs:
        gym.registry.setdefault(spec.id, spec)
    function()
