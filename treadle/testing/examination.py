"""`treadle check`: what holds for a config's parts, found in a few short runs."""

import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory

from engine import ConfigError, Task, TreadleError, WorkerError
from engine.checkpoint import weights_sha256
from engine.compiler.native.building import missing_compiler
from engine.config.imports import where_raised
from engine.errors import did_you_mean
from engine.notices import log
from engine.seeding import derive_seed, global_generators_put_back, seed_globals
from policies import PolicyGroup
from treadle import training
from treadle.assembly.pipeline import wired
from treadle.config.load import changed, config_to_train, is_offline
from treadle.config.stages import PLACES
from treadle.config.typed import Config
from treadle.inference.saved import load
from treadle.testing.own_state import LAYERS, own_stages, unregistered
from treadle.testing.short_runs import ShortRun, short_run
from treadle.testing.shortening import shortened

CHECKS = ("wiring", "training", "saving", "resume", "roles", "compile")
_VERDICTS = {True: "holds", False: "FAILS", None: "not tried"}

Outcome = tuple[bool | None, str]


@dataclass(frozen=True)
class Finding:
    """The outcome of one of the checks."""

    name: str  # one of CHECKS
    holds: bool | None  # None if it could not be tried
    detail: str

    def __str__(self) -> str:
        return f"{self.name:9} {_VERDICTS[self.holds]:10} {self.detail}"


def check(
    preset: str | PathLike[str], *assignments: str, skip: Collection[str] = (), **overrides: object
) -> dict[str, Finding]:
    """Try a config, changed as in `load_config`, and raise an AssertionError if one of the checks fails.

    `skip` names any of "saving", "resume", "roles" and "compile". A mistake in the config or its wiring is raised
    as it is in training. Returns the findings by name.
    """
    skip, optional = [skip] if isinstance(skip, str) else skip, CHECKS[2:]
    if name := min(set(skip) - set(optional), default=None):
        raise ConfigError(f"skip: '{name}' cannot be skipped.{did_you_mean(name, optional)} Use {', '.join(optional)}.")
    with config_to_train(preset, assignments, overrides, None, False) as cfg:
        findings = {finding.name: finding for finding in examine(cfg, skip)}
    if any(finding.holds is False for finding in findings.values()):
        raise AssertionError("\n".join(["", *map(str, findings.values())]))
    return findings


def examine(cfg: Config, skip: Collection[str] = ()) -> Iterator[Finding]:
    yield Finding("wiring", *_wiring(wired(shortened(cfg))))
    with TemporaryDirectory() as folder:
        trial = _Trial(cfg, Path(folder))
        for name in CHECKS[1:]:
            if name in skip:
                continue
            if name != "training" and trial.straight is None:
                yield Finding(name, None, "It needs a run that trains.")
            else:
                yield Finding(name, *trial.tried(getattr(trial, name)))


def _wiring(running: Task) -> Outcome:
    slots = [slot for _, slot in running.pipeline.walk()]
    detail = f"The {len(slots)} stages fit together."
    if undeclared := [slot.name for slot in slots if not slot.declared]:
        detail += f" Without @stage, {_listed(undeclared)} runs in every process, and weakens this check after it."
    return True, detail


class _Trial:
    def __init__(self, cfg: Config, folder: Path) -> None:
        self._cfg, self._short, self._folder = cfg, shortened(cfg), folder
        self._said: list[str] = []
        self.straight: ShortRun | None = None

    def tried(self, attempt: Callable[..., Outcome]) -> Outcome:
        """What a short run says is mostly about its shortness, so it is held back."""
        try:
            with _held_back(self._said):
                return attempt() if self.straight is None else attempt(self.straight)
        except (TreadleError, WorkerError) as error:
            return False, str(error)
        except Exception as error:
            return False, f"{type(error).__name__} {where_raised(error)}: {error}"

    def training(self) -> Outcome:
        run = short_run(self._short, self._folder / "straight")
        ctx = run.task.ctx
        if len(run.trained) < 2:
            return False, f"Only {ctx.train_iter} updates were made in {ctx.env_step:,} steps. {' '.join(self._said)}"
        if idle := [slot.name for slot in own_stages(run.task.pipeline) if slot.active and not slot.calls]:
            return False, f"{_listed(idle)} was never called."
        self.straight = run
        detail = f"{ctx.train_iter:,} updates in {ctx.env_step:,} steps, with smaller sizes than the config's."
        if idle := self._without_effect(run):
            detail += f" Without {_listed(idle)}, the weights are the same. Does the loss read what it changes?"
        return True, detail

    def _without_effect(self, straight: ShortRun) -> list[str]:
        """Among the config's stages that edit a batch."""
        stages = self._short.get("stages", {})
        edits = {slot.name for slot in own_stages(straight.task.pipeline) if {*slot.reads} & {*slot.writes}}
        anchors = {each[place] for each in stages.values() for place in PLACES}
        idle = []
        for name in [name for name in stages if name in edits - anchors and stages[name].replace is None][:3]:
            with suppress(TreadleError):  # another stage needs it
                cfg = changed(self._short, {"stages": {name: None}})
                idle += [name] * (
                    _last(short_run(cfg, self._folder / f"without-{name}", max(straight.iterations))) == _last(straight)
                )
        return idle

    def saving(self, straight: ShortRun) -> Outcome:
        with global_generators_put_back():
            seed_globals(derive_seed(self._cfg.seed, "another process"))
            loaded = load(self._folder / "straight", trust=True).policy
        now = unregistered(loaded)
        for path, value in straight.unregistered.items():
            if value == LAYERS:
                return False, f"The layers in {path} are neither trained nor saved. Put them in an nn.ModuleList."
            if value != now.get(path):
                return False, f"{path} is not saved, and a loaded agent has another. Keep it with register_buffer."
        if weights_sha256(loaded.get_weights()) != _last(straight):
            return False, "The agent that treadle.load gives has other weights than the run ended with."
        return True, "A checkpoint is written, and treadle.load gives its agent."

    def resume(self, straight: ShortRun) -> Outcome:
        stop, end = straight.trained[len(straight.trained) // 2 - 1], max(straight.iterations)
        before = short_run(self._short, self._folder / "stopped", stop)
        if before.iterations[stop].weights != straight.iterations[stop].weights:
            return False, (
                "Two runs of one seed give other weights. Draw from torch, NumPy's global generator or task.rng(name), "
                "and keep no state in a module's variables or a class's."
            )
        after = short_run(self._short, self._folder / "stopped", end)
        differing = _differences(after, straight) - _differences(before, straight)  # a clock differs in any two runs
        if differing or _last(after) != _last(straight):
            held = sorted(name for name in differing if not name.startswith("the logged"))
            what = _listed([*["the weights"] * (_last(after) != _last(straight)), *(held or sorted(differing))[:3]])
            return False, (
                f"Stopping at iteration {stop} of {end} changes {what}. Put what a part remembers in its state_dict() "
                "and load_state_dict(state). An environment must give the same steps for the same seed and actions."
            )
        return True, f"Stopped at iteration {stop} of {end} and resumed, it is the same bit for bit."

    def roles(self, straight: ShortRun) -> Outcome:
        if is_offline(self._cfg) and self._cfg.env.id is None:
            return None, "With no environment, there is nothing for a second process to do."
        role = "evaluator" if is_offline(self._cfg) else "collector"
        cfg = shortened(self._cfg, env_steps=straight.task.ctx.env_step, **{f"{role}s": 1})
        result, _ = training.run(cfg, self._folder / "roles", None, progress=False)
        if not result.updates:
            return False, f"With a {role} in a process of its own, nothing was trained."
        return True, f"It trains with its {role} in a second process."

    def compile(self, straight: ShortRun) -> Outcome:
        if self._cfg.run.device == "cpu" and (reason := missing_compiler()):
            return None, f"Nothing is compiled here: {reason}."
        self._said.clear()
        try:
            run = short_run(shortened(self._cfg, compile=True), self._folder / "compiled", max(straight.iterations))
        except ConfigError as error:
            if "Cannot compile" not in str(error):
                raise
            return False if "not the eager one" in str(error) else None, str(error)
        policies = run.policy.values() if isinstance(run.policy, PolicyGroup) else [run.policy]
        if not all(getattr(getattr(each, "compile_plan", None), "compiles", False) for each in policies):
            return None, " ".join(
                each for each in dict.fromkeys(self._said) if "eager" in each
            ) or "The update runs eagerly."
        return True, "The compiled update gives what the eager one does, from the same state."


def _last(run: ShortRun) -> str:
    return run.iterations[max(run.iterations)].weights


def _differences(run: ShortRun, straight: ShortRun) -> set[str]:
    pairs = [(each.values, straight.iterations[number].values) for number, each in run.iterations.items()]
    return {name for own, other in pairs for name in own.keys() | other.keys() if own.get(name) != other.get(name)}


def _listed(names: list[str]) -> str:
    return " and ".join(names)


@contextmanager
def _held_back(said: list[str]) -> Iterator[None]:
    def keep(record: logging.LogRecord) -> bool:
        said.append(record.getMessage())
        return False

    log.addFilter(keep)
    try:
        yield
    finally:
        log.removeFilter(keep)
