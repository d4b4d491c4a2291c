"""Running a config from start to end."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from os import PathLike
from typing import Any

from engine import Task, make_envs, task
from engine.checkpoint import weights_sha256
from engine.config.documents import to_easydict, unsaveable
from engine.notices import log
from engine.trust import Caution, current_caution
from middleware import interaction_evaluator, metrics_logger, progress_bar, termination_checker
from policies import A3CPolicy
from treadle.config import config_to_train, policy_class
from treadle.launching import roles_calling
from treadle.recipes.gradients import use_gradient_workers
from treadle.recipes.off_policy import use_off_policy
from treadle.recipes.on_policy import use_on_policy


@dataclass(frozen=True)
class Result:
    env_steps: int
    updates: int
    eval_return: float  # the mean true return of the final weights, on fresh episodes
    eval_success: float | None  # the share of them with info["is_success"], if the environment reports it
    train_seconds: float  # first step to last, without evaluation
    weights_sha256: str
    run_dir: str


def train(
    preset: str | PathLike[str] | None = None,
    *assignments: str,
    out: str | PathLike[str] | None = None,
    resume: str | PathLike[str] | None = None,
    trust: bool = False,
    progress: bool = True,
    **overrides: Any,
) -> Result:
    """Train a preset or YAML file, changed as in `load_config`. The run folder is `out`, or a new one in `runs/`.

    With `resume` in place of a preset, go on with the run in that folder. `trust` lifts the limits on what its
    config may name.
    """
    with config_to_train(preset, assignments, overrides, resume, trust) as cfg:
        return run(cfg, out, resume, progress)[0]


def run(cfg: Any, out: Any, resume: Any, progress: bool) -> tuple[Result, Task]:
    settings = {**cfg, "env": dict(cfg.env)}  # unpickling an EasyDict would make one of env.kwargs
    for kwargs in (cfg.env.kwargs, *(wrapper["kwargs"] for wrapper in cfg.env.wrappers)):
        for name in unsaveable(kwargs):
            log.warning(
                f"config.yaml cannot hold the environment's argument `{name}`, so eval and --resume will not have it. "
                "Build the environment in a function of a module, and name that in env.id."
            )
    role = partial(_run_role, settings, current_caution())
    with roles_calling(role), task.start(cfg, out=out, resume=resume) as running:
        policy = use_recipe(cfg, progress)
        running.run()
    ctx = running.ctx
    result = Result(
        env_steps=ctx.env_step,
        updates=ctx.train_iter,
        eval_return=ctx.metrics["final/return"][0],
        eval_success=ctx.metrics["final/success"][0] if "final/success" in ctx.metrics else None,
        train_seconds=running.train_seconds,
        weights_sha256=weights_sha256(policy.get_weights()),
        run_dir=str(running.run_dir),
    )
    return result, running


def _run_role(settings: Mapping[str, Any], caution: Caution | None) -> None:
    cfg = to_easydict(settings)
    with caution.active() if caution else nullcontext(), task.start(cfg):
        use_recipe(cfg)
        task.run()


def use_recipe(cfg: Any, progress: bool = True) -> Any:
    """Give the current task the whole pipeline for this config. Returns the policy."""
    envs, eval_envs = make_envs(cfg), make_envs(cfg, evaluation=True)
    policy = policy_class(cfg)(envs.observation_space, envs.action_space, cfg.policy)
    if policy.trains_on == "replay":
        use_off_policy(cfg, policy, envs)
    elif isinstance(policy, A3CPolicy):
        use_gradient_workers(cfg, policy, envs)
    else:
        use_on_policy(cfg, policy, envs)
    task.use(interaction_evaluator(cfg, policy, eval_envs))
    task.use(metrics_logger(cfg))
    if progress:
        task.use(progress_bar(cfg))
    task.use(termination_checker(max_env_step=cfg.run.env_steps))
    return policy
