"""Opening a run folder."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

from engine import Task, checkpoint, make_envs
from engine.config import documents
from engine.config.changes import refuse_changes
from engine.config.schema import EngineSettings, setting
from engine.envs.spaces import is_saved_space, space_from_state
from engine.errors import ConfigError, TreadleError
from engine.runner.run_folder import CONFIG_FILE, locate, saved_config
from engine.trust import Caution
from middleware.evaluator import evaluate
from treadle.agent import Agent
from treadle.config import in_steps, policy_class


def load(
    run_dir: str | PathLike[str],
    *,
    best: bool = False,
    policy: Any = None,
    model: nn.Module | None = None,
    trust: bool = False,
) -> Agent:
    """The agent in a run's latest or `best` checkpoint, or in the one given, on the CPU. It needs no environment.

    If a script trained its own `policy` class or `model`, pass those again. `trust` lifts the limits on what the
    run's config may name.
    """
    folder, cfg, saved = _open(run_dir, best)
    with Caution(folder, trust).active():
        return _agent(folder, cfg, saved, policy, model)


def evaluate_run(
    run_dir: Path, episodes: int | None, seed: int | None, best: bool = False, trust: bool = False
) -> dict[str, Any]:
    """What `treadle eval` reports: the fields of a training Result, for fresh episodes of the saved weights."""
    folder, cfg, saved = _open(run_dir, best)
    cfg = documents.merge(cfg, {} if episodes is None else {"eval": {"episodes": episodes}})
    cfg = documents.merge(cfg, {} if seed is None else {"seed": seed})
    with Caution(folder, trust).active():
        agent = _agent(folder, cfg, saved)
        with Task().start(cfg):
            envs = make_envs(cfg, evaluation=True)
            for name in ("observation_space", "action_space"):
                if not is_saved_space(getattr(envs, name), saved["parts"]["policy"][name]):
                    raise ConfigError(
                        f"The environment's {name} is now {getattr(envs, name)}, but the agent was trained on "
                        f"{getattr(agent.policy, name)}. Put env.id and env.kwargs in {CONFIG_FILE} back as they were."
                    )
            figures = evaluate(agent.policy, envs, EngineSettings.of(cfg).eval)
    return {
        "env_steps": saved["counters"]["env_step"],
        "updates": saved["counters"]["train_iter"],
        "eval_return": figures["return"],
        "eval_success": figures.get("success"),
        "train_seconds": saved["train_seconds"],
        "weights_sha256": checkpoint.weights_sha256(agent.policy.get_weights()),
        "run_dir": str(folder),
    }


def _open(path: str | PathLike[str], best: bool) -> tuple[Path, dict[str, Any], Mapping[str, Any]]:
    """The run folder, its config, and the chosen checkpoint's state."""
    folder, chosen = locate(path)
    if chosen and best:
        raise ConfigError(f"{path} is one checkpoint, so there is no best to choose. Give the run folder.")
    chosen = chosen or (checkpoint.best if best else checkpoint.latest)(folder)
    cfg, saved = saved_config(folder), checkpoint.load(chosen)
    refuse_changes(saved["config"], cfg, among=("policy.model.*", "policy.normalize.*", "env.frame_stack"))
    return folder.resolve(), cfg, saved


def _agent(
    folder: Path, cfg: Mapping[str, Any], saved: Mapping[str, Any], policy: Any = None, model: nn.Module | None = None
) -> Agent:
    state = saved["parts"].get("policy")
    if state is None:
        raise TreadleError(f"{folder} holds no policy. Only a pipeline with a trainer or a collector saves one.")
    if policy is None:
        policy = policy_class(cfg)
        if policy.__name__ != state["name"]:
            raise TreadleError(
                f"{folder} was trained with {state['name']}, which its config does not name. "
                f"Open it from Python with treadle.load(run_dir, policy={state['name']})."
            )
    observation_space, action_space = (space_from_state(state[name]) for name in ("observation_space", "action_space"))
    settings = in_steps(cfg.get("policy"), EngineSettings.of(cfg).run.env_steps)
    loaded = policy(observation_space, action_space, settings, model=model, seed=0, device="cpu", compile=False)
    loaded.set_weights(state["weights"])
    loaded.env_step = state["env_step"]
    return Agent(loaded, setting(cfg, "env.frame_stack", 1))
