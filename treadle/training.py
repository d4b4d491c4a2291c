"""Running a config from start to end."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from os import PathLike
from typing import Any

from engine import Task, WiringError, task
from engine.checkpoint import weights_sha256
from engine.config.documents import for_pickling, to_easydict, unsaveable
from engine.config.trust import TrustPolicy, current_trust_policy
from engine.notices import log, notices_shown
from engine.seeding import global_generators_put_back
from middleware.monitor.diagnostics.stage import findings_of
from treadle.assembly.pipeline import Sink, check_wiring, use_recipe
from treadle.config.load import config_to_train
from treadle.config.typed import Config
from treadle.launching import roles_calling


@dataclass(frozen=True)
class Result:
    """What a run came to. `eval_return` is the mean true return of its final weights, on fresh episodes."""

    env_steps: int
    updates: int
    eval_return: float | None  # None with no environment
    eval_success: float | None  # the share of them with info["is_success"], if the environment reports it
    train_seconds: float  # first step to last, without evaluation
    weights_sha256: str
    run_dir: str
    findings: dict[str, str] = field(default_factory=dict, hash=False)  # what looks wrong, and what to try, by name


def train(
    preset: str | PathLike[str] | None = None,
    *assignments: str,
    out: str | PathLike[str] | None = None,
    resume: str | PathLike[str] | None = None,
    trust: bool = False,
    progress: bool = True,
    on_metrics: Sink | None = None,
    **overrides: Any,
) -> Result:
    """Train a preset or YAML file, changed as in `load_config`. The run folder is `out`, or a new one in `runs/`.

    With `resume` in place of a preset, go on with the run in that folder. `trust` lifts the limits on what its
    config may name. `on_metrics` is called with each row of `metrics.jsonl`.
    """
    shown = notices_shown() if progress else nullcontext()
    with config_to_train(preset, assignments, overrides, resume, trust) as cfg, shown:
        return run(cfg, out, resume, progress, [on_metrics] if on_metrics else [])[0]


def run(
    cfg: Config,
    out: str | PathLike[str] | None,
    resume: str | PathLike[str] | None,
    progress: bool,
    sinks: Sequence[Sink] = (),
) -> tuple[Result, Task]:
    own = cfg["eval"]["env"]
    for kwargs in (each["kwargs"] for each in (cfg["env"], own, *cfg["env"]["wrappers"], *(own["wrappers"] or ()))):
        for name in unsaveable(kwargs):
            log.warning(
                f"config.yaml cannot hold the environment's argument `{name}`, so eval and --resume will not have it. "
                "Build the environment in a function of a module, and name that in env.id."
            )
    role = partial(_run_role, for_pickling(cfg), current_trust_policy())
    with global_generators_put_back(), roles_calling(role), task.start(cfg, out=out, resume=resume) as running:
        policy = use_recipe(cfg, progress, sinks)
        try:
            running.run()
        except WiringError:
            check_wiring(cfg, running)  # which names the key, if that is where the run failed
            raise
    ctx = running.ctx
    if cfg.get("recipe") and not ctx.train_iter:
        log.warning(f"Nothing was trained. Does the recipe {cfg.recipe.type} have a trainer?")
    final = {name: values[0] for name, values in ctx.metrics.items() if name.startswith("final/")}
    result = Result(
        env_steps=ctx.env_step,
        updates=ctx.train_iter,
        eval_return=final.get("final/return"),
        eval_success=final.get("final/success"),
        train_seconds=running.train_seconds,
        weights_sha256=weights_sha256(policy.get_weights()),
        run_dir=str(running.run_dir),
        findings=findings_of(running.pipeline),
    )
    return result, running


def _run_role(settings: Mapping[str, Any], trust_policy: TrustPolicy | None) -> None:
    cfg = to_easydict(settings)
    with trust_policy.active() if trust_policy else nullcontext(), task.start(cfg):
        use_recipe(cfg)
        task.run()
