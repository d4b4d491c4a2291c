"""Opening a run folder."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from os import PathLike
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from engine import Task, checkpoint, make_agent_envs, make_envs
from engine.checkpoint.run_folder import CONFIG_FILE, locate, saved_config
from engine.config import documents
from engine.config.changes import as_when_saved, refuse_changes
from engine.config.schema import EngineSettings, setting
from engine.config.trust import TrustPolicy
from engine.datasets.spaces import check_alike
from engine.envs.agents import AgentEnvs
from engine.envs.carried import Moments
from engine.envs.masks import has_mask
from engine.envs.spaces import are_same, is_saved_space, space_from_state
from engine.errors import ConfigError, TreadleError
from engine.notices import Notices
from engine.precision import float32_by_default
from middleware.collect.evaluator import check_fits, evaluate, share_statistics
from policies.bandits.ridge import RidgeModels
from policies.core.contract import Policy
from policies.core.group import PolicyGroup, saved_policies, saved_spaces
from policies.core.runtime import Runtime
from treadle.config.algorithms import policy_class
from treadle.config.load import in_steps, is_offline
from treadle.inference.adapting import AdaptingAgent
from treadle.inference.agent import Agent, Agents
from treadle.inference.bandit import Bandit

_NEEDED_TO_LOAD = ("observation_space", "action_space", "weights", "env_step")
_SHAPE_THE_WEIGHTS = (
    "policy.model.*",
    "policy.normalize.*",
    "env.frame_stack",
    "env.frame_padding",
    "agents.*.model.*",
    "agents.*.normalize.*",
)


def load(
    run_dir: str | PathLike[str],
    *,
    best: bool = False,
    policy: type[Policy] | Mapping[str, type[Policy]] | None = None,
    model: nn.Module | None = None,
    trust: bool = False,
) -> Agent:
    """The agent in a run's latest or `best` checkpoint, or in the one given, on the CPU. It needs no environment.

    If a script trained its own `policy` class or `model`, pass those again. `trust` lifts the limits on what the
    run's config may name. A bandit's run gives a `Bandit`, which can go on learning, and a meta-learner's
    an `AdaptingAgent`.
    """
    folder, cfg, saved = _open(run_dir, best)
    if model is not None and torch.get_default_dtype() is not torch.float32:
        model = model.float()  # as it was in training
    with TrustPolicy(folder, trust).active():
        agent = _agent(folder, cfg, saved, policy, model)
    agent._statistics = _statistics(saved)
    return agent


def evaluate_run(
    run_dir: Path,
    episodes: int | None,
    seed: int | None,
    best: bool = False,
    trust: bool = False,
    env: str | None = None,
) -> dict[str, Any]:
    """What `treadle eval` reports: the fields of a training Result, for fresh episodes of the saved weights."""
    with playing(run_dir, best, trust, {"eval.episodes": episodes, "seed": seed, "env.id": env}) as opened:
        folder, cfg, saved, policy, envs = opened
        figures = evaluate(policy, envs, EngineSettings.of(cfg).eval)
    return {
        "env_steps": saved["counters"]["env_step"],
        "updates": saved["counters"]["train_iter"],
        "eval_return": figures["return"],
        "eval_success": figures.get("success"),
        "train_seconds": saved["train_seconds"],
        "weights_sha256": checkpoint.weights_sha256(policy.get_weights()),
        "run_dir": str(folder),
        **{f"eval_{name}": value for name, value in figures.items() if name.startswith("return/")},
    }


class Playing(NamedTuple):
    folder: Path
    cfg: dict[str, Any]
    saved: Mapping[str, Any]
    policy: Any
    envs: Any


@contextmanager
def playing(run_dir: Path, best: bool, trust: bool, changes: Mapping[str, Any]) -> Iterator[Playing]:
    """A run's saved policy, and environments to evaluate it in. Of `changes` to its config, None changes nothing."""
    folder, cfg, saved = _open(run_dir, best)
    cfg = documents.merge(cfg, documents.expand({key: value for key, value in changes.items() if value is not None}))
    cfg = documents.merge(cfg, {"run": {"device": "cpu"}})  # where the agent is, whatever it was trained on
    if EngineSettings.of(cfg).env.id is None:
        raise ConfigError(f"{run_dir} was trained with no environment. Name one with --env ID.")
    with TrustPolicy(folder, trust).active():
        policy: Any = _agent(folder, cfg, saved).policy
        with Task().start(cfg):
            several = isinstance(policy, PolicyGroup)
            envs: Any = (make_agent_envs if several else make_envs)(cfg, evaluation=True)
            if has_own_env := EngineSettings.of(cfg).eval.env.is_set:
                check_fits(policy, envs)
            elif several:
                _check_agents(envs, policy)
            for name in () if several or has_own_env else ("observation_space", "action_space"):
                if is_offline(cfg) or changes.get("env.id"):  # bounds that were inferred are not the environment's
                    check_alike(name, getattr(policy, name), getattr(envs, name), "The agent's")
                elif not is_saved_space(getattr(envs, name), saved["parts"]["policy"][name]):
                    raise ConfigError(
                        f"The environment's {name} is now {getattr(envs, name)}, but the agent was trained on "
                        f"{getattr(policy, name)}. Put env.id and env.kwargs in {CONFIG_FILE} back as they were."
                    )
            share_statistics(envs, _statistics(saved), Notices())
            yield Playing(folder, cfg, saved, policy, envs)


def _statistics(saved: Mapping[str, Any]) -> list[Moments]:
    """The best checkpoint holds no environments, and so has them apart."""
    return saved.get("statistics") or saved["parts"].get("envs", {}).get("statistics", [])


def _check_agents(envs: AgentEnvs, policies: PolicyGroup) -> None:
    for agent in dict.fromkeys([*envs.spaces, *policies.spaces]):
        now, then = envs.spaces.get(agent), policies.spaces.get(agent)
        if not (now and then and all(map(are_same, now, then))):
            raise ConfigError(
                f"The environment has {now or 'nothing'} for {agent}, but the run had {then or 'no such agent'}. "
                f"Put env.id and env.kwargs in {CONFIG_FILE} back as they were."
            )


def _open(path: str | PathLike[str], best: bool) -> tuple[Path, dict[str, Any], Mapping[str, Any]]:
    """The run folder, its config, and the chosen checkpoint's state."""
    folder, chosen = locate(path)
    if chosen and best:
        raise ConfigError(f"{path} is one checkpoint, so there is no best to choose. Give the run folder.")
    chosen = chosen or (checkpoint.best if best else checkpoint.latest)(folder)
    cfg, saved = saved_config(folder), checkpoint.load(chosen)
    cfg = documents.merge(cfg, documents.parse_overrides(as_when_saved(cfg)))
    refuse_changes(saved["config"], cfg, among=_SHAPE_THE_WEIGHTS)
    return folder.resolve(), cfg, saved


@float32_by_default()
def _agent(
    folder: Path, cfg: Mapping[str, Any], saved: Mapping[str, Any], policy: Any = None, model: nn.Module | None = None
) -> Agent:
    state = saved["parts"].get("policy")
    if state is None:
        raise TreadleError(f"{folder} holds no policy. Only a pipeline with a trainer or a collector saves one.")
    cfg = {**cfg, "seed": setting(saved["config"] or {}, "seed", 0)}
    timed = in_steps({name: cfg.get(name) for name in ("policy", "agents")}, EngineSettings.of(cfg).run.env_steps)
    if states := saved_policies(state):

        def member(observation_space: Any, action_space: Any, settings: Any, seat: Any) -> Any:
            own = policy.get(seat.name) if isinstance(policy, Mapping) else policy
            loaded = _policy(folder, cfg, settings, states[seat.name], own, model=deepcopy(model), seat=seat)
            loaded.rng = np.random.default_rng(list(states).index(seat.name))  # or all would draw the same actions
            return loaded

        agents = SimpleNamespace(spaces=saved_spaces(state), turn_based=state["turn_based"])
        return Agents(
            PolicyGroup(agents, {**timed, "agents": {**(timed["agents"] or {}), "mapping": state["teams"]}}, member)
        )
    loaded = _policy(folder, cfg, timed["policy"], state, policy, model=model)
    frames, padding = setting(cfg, "env.frame_stack", 1), setting(cfg, "env.frame_padding", "first")
    if loaded.adapts:
        return AdaptingAgent(loaded, frames, has_mask(loaded.observation_space), padding)
    if not (isinstance(loaded.model, RidgeModels) and frames == 1):
        return Agent(loaded, frames, padding)
    loaded.rng = np.random.default_rng()  # or every start of a service would explore in the same way
    return Bandit.from_policy(loaded)


def _policy(
    folder: Path, cfg: Mapping[str, Any], settings: Any, state: Mapping[str, Any], kind: Any, **options: Any
) -> Any:
    if missing := [key for key in _NEEDED_TO_LOAD if key not in state]:
        raise TreadleError(
            f"The policy in {folder} cannot be opened without its environment, since its state_dict() lacks "
            f"{', '.join(missing)}. Make the class with build_policy, or have it save those as BuiltPolicy does."
        )
    if kind is None:
        kind = policy_class({"policy": settings})
        if kind.__name__ != state.get("name", kind.__name__):
            raise TreadleError(
                f"{folder} was trained with {state['name']}, which its config does not name. "
                f"Open it from Python with treadle.load(run_dir, policy={state['name']})."
            )
    observation_space, action_space = (space_from_state(state[name]) for name in ("observation_space", "action_space"))
    if "runtime" in inspect.signature(kind).parameters:  # a hand-written policy need not take one
        options["runtime"] = Runtime(cfg=cfg)
    # With the run's seed, a random tensor that the network never registered is drawn as it was in training.
    loaded = kind(observation_space, action_space, settings, seed=cfg["seed"], device="cpu", compile=False, **options)
    loaded.rng = np.random.default_rng(0)
    loaded.set_weights(state["weights"])
    loaded.env_step = state["env_step"]
    return loaded
