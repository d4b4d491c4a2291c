"""Running a config from start to end."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from os import PathLike
from typing import Any

from engine import Dataset, Task, load_dataset, make_agent_envs, make_envs, task
from engine.checkpoint import weights_sha256
from engine.config.documents import to_easydict, unsaveable
from engine.config.sizes import check_sizes
from engine.config.trust import TrustPolicy, current_trust_policy
from engine.datasets.dataset import placeholder
from engine.envs.widths import widths_of
from engine.notices import log
from engine.seeding import global_generators_put_back
from middleware import interaction_evaluator, metrics_logger, progress_bar, termination_checker, warm_starter
from policies import A3CPolicy, PolicyGroup
from treadle.config.agents import has_agents
from treadle.config.load import config_to_train, named_policy, policy_class
from treadle.launching import roles_calling
from treadle.recipes.gradients import use_gradient_workers
from treadle.recipes.meta import use_meta_learning
from treadle.recipes.multi_agent import use_multi_agent
from treadle.recipes.off_policy import use_off_policy
from treadle.recipes.offline import use_offline
from treadle.recipes.on_policy import use_on_policy

Sink = Callable[[dict[str, float]], Any]


@dataclass(frozen=True)
class Result:
    env_steps: int
    updates: int
    eval_return: float | None  # the mean true return of the final weights on fresh episodes; None with no environment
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
    on_metrics: Sink | None = None,
    **overrides: Any,
) -> Result:
    """Train a preset or YAML file, changed as in `load_config`. The run folder is `out`, or a new one in `runs/`.

    With `resume` in place of a preset, go on with the run in that folder. `trust` lifts the limits on what its
    config may name. `on_metrics` is called with each row of `metrics.jsonl`.
    """
    with config_to_train(preset, assignments, overrides, resume, trust) as cfg:
        return run(cfg, out, resume, progress, [on_metrics] if on_metrics else [])[0]


def run(cfg: Any, out: Any, resume: Any, progress: bool, sinks: Sequence[Sink] = ()) -> tuple[Result, Task]:
    own = dict(cfg.eval.env)  # unpickling an EasyDict would make one of its kwargs
    settings = {**cfg, "env": dict(cfg.env), "eval": {**cfg.eval, "env": own}}
    for kwargs in (each["kwargs"] for each in (cfg.env, own, *cfg.env.wrappers, *(own["wrappers"] or ()))):
        for name in unsaveable(kwargs):
            log.warning(
                f"config.yaml cannot hold the environment's argument `{name}`, so eval and --resume will not have it. "
                "Build the environment in a function of a module, and name that in env.id."
            )
    role = partial(_run_role, settings, current_trust_policy())
    with global_generators_put_back(), roles_calling(role), task.start(cfg, out=out, resume=resume) as running:
        policy = use_recipe(cfg, progress, sinks)
        running.run()
    ctx = running.ctx
    final = {name: values[0] for name, values in ctx.metrics.items() if name.startswith("final/")}
    result = Result(
        env_steps=ctx.env_step,
        updates=ctx.train_iter,
        eval_return=final.get("final/return"),
        eval_success=final.get("final/success"),
        train_seconds=running.train_seconds,
        weights_sha256=weights_sha256(policy.get_weights()),
        run_dir=str(running.run_dir),
    )
    return result, running


def _run_role(settings: Mapping[str, Any], trust_policy: TrustPolicy | None) -> None:
    cfg = to_easydict(settings)
    with trust_policy.active() if trust_policy else nullcontext(), task.start(cfg):
        use_recipe(cfg)
        task.run()


def use_recipe(cfg: Any, progress: bool = True, sinks: Sequence[Sink] = ()) -> Any:
    """Give the current task the whole pipeline for this config. Returns the policy."""
    kind, make = policy_class(cfg), make_agent_envs if has_agents(cfg) else make_envs
    source: Any = None if kind.trains_on == "dataset" else make(cfg)
    eval_envs = None if cfg.env.id is None else make(cfg, evaluation=True)
    if source is None:
        source = _dataset(cfg, kind, eval_envs)
        check_sizes(cfg, widths_of(source.observation_space, source.action_space))
    if has_agents(cfg):
        policy: Any = PolicyGroup(source, cfg, named_policy)
    else:
        policy = kind(source.observation_space, source.action_space, cfg.policy)
    if cfg.run.get("init_from") is not None:
        task.use(warm_starter(cfg, policy))
    if has_agents(cfg):
        use_multi_agent(cfg, policy, source)
    elif policy.trains_on == "dataset":
        use_offline(cfg, policy, source)
    elif policy.trains_on == "replay":
        use_off_policy(cfg, policy, source)
    elif policy.adapts:
        use_meta_learning(cfg, policy, source)
    elif isinstance(policy, A3CPolicy):
        use_gradient_workers(cfg, policy, source)
    else:
        use_on_policy(cfg, policy, source)
    if eval_envs is not None:
        task.use(interaction_evaluator(cfg, policy, eval_envs))
    task.use(metrics_logger(cfg, *sinks))
    if progress:
        task.use(progress_bar(cfg))
    task.use(termination_checker(max_env_step=cfg.run.env_steps))
    return policy


def _dataset(cfg: Any, kind: Any, envs: Any) -> Dataset:
    if cfg.data.source is None:  # only `explain` comes this far without one
        return placeholder(envs)
    needs_rewards = getattr(kind.settings, "learns_from", None) != "actions"
    dataset = load_dataset(cfg.data, envs, needs_rewards=needs_rewards)
    returns = f", with a mean return of {dataset.returns.mean():.4g}" if dataset.rows.reward.any() else ""
    log.info(f"{dataset}{returns}.{' Without env.id, nothing is evaluated.' if envs is None else ''}")
    return dataset
