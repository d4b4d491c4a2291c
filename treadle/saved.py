"""Opening a run folder."""

from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

from engine import Task, checkpoint, make_envs
from engine.config import documents
from engine.config.schema import EngineSettings, setting
from engine.envs.spaces import space_from_state, space_to_state
from engine.errors import ConfigError, TreadleError
from engine.runner.run_folder import CONFIG_FILE
from middleware.evaluator import evaluate
from treadle.agent import Agent
from treadle.config import policy_class


def load(run_dir: str | PathLike[str], *, policy: Any = None, model: nn.Module | None = None) -> Agent:
    """The agent in a run folder's latest checkpoint, on the CPU. It needs no environment.

    If a script trained its own `policy` class or `model`, pass those again.
    """
    cfg = _saved_config(Path(run_dir))
    folder = checkpoint.latest(Path(run_dir))
    state = checkpoint.load(folder)["parts"].get("policy")
    if state is None:
        raise TreadleError(f"{folder} holds no policy. Only a pipeline with a trainer or a collector saves one.")
    if policy is None:
        policy = policy_class(cfg)
        if policy.__name__ != state["name"]:
            raise TreadleError(
                f"{run_dir} was trained with {state['name']}, which its config does not name. "
                f"Open it from Python with treadle.load(run_dir, policy={state['name']})."
            )
    observation_space, action_space = (space_from_state(state[name]) for name in ("observation_space", "action_space"))
    loaded = policy(
        observation_space, action_space, cfg.get("policy"), model=model, seed=0, device="cpu", compile=False
    )
    loaded.set_weights(state["weights"])
    loaded.env_step = state["env_step"]
    return Agent(loaded, setting(cfg, "env.frame_stack", 1))


def evaluate_run(run_dir: Path, episodes: int | None, seed: int | None) -> dict[str, Any]:
    """What `treadle eval` reports: the fields of a training Result, for fresh episodes of the saved weights."""
    cfg = _saved_config(run_dir)
    cfg = documents.merge(cfg, {} if episodes is None else {"eval": {"episodes": episodes}})
    cfg = documents.merge(cfg, {} if seed is None else {"seed": seed})
    saved = checkpoint.load(checkpoint.latest(run_dir))
    agent = load(run_dir)
    with Task().start(cfg):
        envs = make_envs(cfg, evaluation=True)
        for name in ("observation_space", "action_space"):
            if space_from_state(space_to_state(getattr(envs, name))) != getattr(agent.policy, name):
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
        "run_dir": str(run_dir.resolve()),
    }


def _saved_config(run_dir: Path) -> dict[str, Any]:
    if not (run_dir / CONFIG_FILE).is_file():
        raise ConfigError(f"{run_dir} is not a run folder: it has no {CONFIG_FILE}. Give the folder that train wrote.")
    return documents.read_yaml(run_dir / CONFIG_FILE)
