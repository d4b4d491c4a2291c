"""The whole pipeline of a config."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from engine import Dataset, Envs, Task, WiringError, load_dataset, make_agent_envs, make_envs, task
from engine.config.sizes import check_sizes
from engine.datasets.dataset import placeholder
from engine.envs.widths import widths_of
from engine.notices import log
from engine.runner.declaration import Middleware, name_of
from engine.runner.stage import leaving_out
from engine.seeding import global_generators_put_back
from middleware import (
    diagnostics_logger,
    interaction_evaluator,
    metrics_logger,
    progress_bar,
    termination_checker,
    warm_starter,
)
from policies import Policy, PolicyGroup
from treadle.assembly.building import AddedStage, recipe_stages
from treadle.assembly.multi_agent import multi_agent_stages
from treadle.assembly.placing import Layout
from treadle.assembly.supplies import Supplies, supplies_for
from treadle.config.agents import has_agents
from treadle.config.algorithms import named_policy, policy_class
from treadle.config.enhancers import implied_stages
from treadle.config.stages import RECIPES, stages_in
from treadle.config.typed import Config

Sink = Callable[[dict[str, float]], object]


def use_recipe(cfg: Config, progress: bool = True, sinks: Sequence[Sink] = ()) -> Any:
    """Give the current task the whole pipeline for this config. Returns the policy."""
    kind, make = policy_class(cfg), make_agent_envs if has_agents(cfg) else make_envs
    source: Any = None if kind.trains_on == "dataset" else make(cfg)
    eval_envs: Any = None if cfg.env.id is None else make(cfg, evaluation=True)
    if source is None:
        source = _dataset(cfg, getattr(kind.settings, "learns_from", None) != "actions", eval_envs)
        check_sizes(cfg, widths_of(source.observation_space, source.action_space))
    if has_agents(cfg):
        policy: Any = PolicyGroup(source, cfg, named_policy)
    else:
        policy = kind(source.observation_space, source.action_space, cfg.policy)

    def ending() -> list[Middleware]:
        evaluating = [] if eval_envs is None else [interaction_evaluator(cfg, policy, eval_envs)]
        measuring = [] if has_agents(cfg) else [diagnostics_logger(cfg, policy)]  # each of several has its own
        with leaving_out([] if progress else ["progress_bar"]):  # and yet a stage may be placed by it
            reporting = [metrics_logger(cfg, *sinks), progress_bar(cfg)]
        return [*evaluating, *measuring, *reporting, termination_checker(max_env_step=cfg.run.env_steps)]

    for stage in stages_for(supplies_for(cfg, policy, source, eval_envs), ending):
        if progress or name_of(stage) != "progress_bar":
            task.use(stage)
    task.follows_config = True
    return policy


def stages_for(whole: Supplies, ending: Callable[[], list[Middleware]] = list) -> list[Middleware]:
    """The recipe's stages and then the `ending`, with those that the algorithm and the config add."""
    cfg, policy = whole["cfg"], whole["policy"]

    @cache
    def supplies(name: str | None) -> Supplies:
        if name is None:
            return whole
        return supplies_for(policy.config_of(name), policy[name], policy[name]).plus(policies=policy)

    implied, configured = _implied(cfg, policy), _configured(cfg)
    with leaving_out(str(each.settings.replace) for each in configured):
        starting = [] if cfg.run.init_from is None else [warm_starter(cfg, policy)]
        with leaving_out(str(each.settings.replace) for each in implied):
            by_policy = isinstance(policy, PolicyGroup) and not _takes_all_policies(cfg)
            own = multi_agent_stages(supplies) if by_policy else recipe_stages(whole)
        layout = Layout([*starting, *own], ending(), supplies)
    layout.add([*(each for each in implied if each.name not in layout.names()), *configured])
    return layout.stages()


def wired(cfg: Config) -> Task:
    """The pipeline, built and checked, and never run."""
    with global_generators_put_back(), Task().start(cfg) as running:
        use_recipe(cfg, progress=False)
        check_wiring(cfg, running)
    return running


def check_wiring(cfg: Config, running: Task) -> None:
    """As `Task.check`, but a refusal names the config key that can put it right."""
    try:
        running.check()
    except WiringError as error:
        stages = cfg.get("stages") or ()
        named = (
            [error.stage]
            if error.stage in stages
            else [each for each in stages if re.search(rf"\b{each}\b", str(error))]
        )
        keys = [f"stages.{name}" for name in named or stages]
        keys += ["recipe"] * (bool(cfg.get("recipe")) and not named)
        if not keys:
            raise
        fix = f" Move it with {keys[0]}.before or .after; `treadle explain` lists the stages." if named else ""
        raise WiringError(f"{', '.join(keys)}: {error}{fix}", error.stage) from None


def _configured(cfg: Config) -> list[AddedStage]:
    return [AddedStage(name, each, f"stages.{name}", True) for name, each in stages_in(cfg.get("stages")).items()]


def _implied(cfg: Config, policy: Policy | PolicyGroup) -> list[AddedStage]:
    """Those that groups such as `her` turn on, and those of the policies' algorithms."""
    added = {
        name: AddedStage(name, settings, key)
        for key, stages in implied_stages(cfg).items()
        for name, settings in stages_in(stages, key).items()
    }
    members: Mapping[str, Policy] = policy if isinstance(policy, PolicyGroup) else {"": policy}
    for owner, member in members.items():
        for name, settings in stages_in(member.stages, f"{(key := type(member).__name__)}.stages").items():
            first = added.get(name) or AddedStage(name, settings, key, policies=frozenset())
            added[name] = first if first.policies is None else replace(first, policies=first.policies | {owner})
    return list(added.values())


def _takes_all_policies(cfg: Config) -> bool:
    return (
        bool(cfg.get("recipe")) and "policies" in inspect.signature(RECIPES.find(cfg.recipe.type, "recipe")).parameters
    )


def _dataset(cfg: Config, needs_rewards: bool, envs: Envs | None) -> Dataset:
    if cfg.data.source is None:  # only `explain` comes this far without one
        return placeholder(envs)
    dataset = load_dataset(cfg.data, envs, needs_rewards=needs_rewards)
    returns = f", with a mean return of {dataset.returns.mean():.4g}" if dataset.rows.reward.any() else ""
    log.info(f"{dataset}{returns}.{' Without env.id, nothing is evaluated.' if envs is None else ''}")
    return dataset
