"""`treadle export`: a trained agent as one ONNX file, from raw observations to the environment's actions."""

import logging
import warnings
from collections.abc import Mapping
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path
from typing import Any
from urllib.parse import quote

import torch
from gymnasium import spaces
from torch import Tensor, nn

from engine.checkpoint.run_folder import locate
from engine.config.env_settings import FramePadding
from engine.data.batch import to_tensors
from engine.data.columns import Columns, leaves, map_columns, nest, select
from engine.envs.frames import NOT_STACKED
from engine.envs.spaces import SpaceReader, leaf_spaces
from engine.errors import ConfigError
from engine.extras import import_extra
from engine.notices import log
from engine.precision import float32_by_default
from middleware.collect.rollout import initial_memory
from treadle.inference.agent import Agent
from treadle.inference.saved import load
from treadle.outputs import save

_EXAMPLE_ROWS = 3  # torch would take a batch of 1 to be always so


class _Acting(nn.Module):
    """`Agent.act` for a batch, with what the agent remembers passed in and out. All of that starts as zeros."""

    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self._agent, self._policy = agent, agent.policy
        self.model = agent.policy.model
        memory = initial_memory(agent.policy, agent.action_space, 1) if agent.policy.recurrent else {}
        self._first_state = to_tensors(memory["state"]) if memory else None
        self.example = self._example()
        self._paths = [path for path, _ in leaves(self.example)]

    def forward(self, *columns: Tensor) -> tuple[Tensor, ...]:
        return tuple(column for _, column in leaves(self.step(nest(zip(self._paths, columns, strict=True)))))

    def step(self, given: Columns) -> Columns:
        step, remembered = Columns(obs=given.obs), Columns()
        if "state" in given:
            started = given.state.started
            remembered["started"] = torch.ones_like(started)
            if self._agent.frame_stack > 1:
                step["obs"] = _stacked(given.obs, given.state.frames, started, self._agent.frame_padding)
                remembered["frames"] = _stacks_in(step.obs)
            if self._first_state is not None:
                step["state"] = map_columns(
                    lambda *pair: _either(started, *pair), given.state.memory, self._first_state
                )
        chosen = self._policy.act_on_tensors(step)
        if self._first_state is not None:
            remembered["memory"] = chosen["state"]
        action = _env_action(self._agent.action_space, chosen["action"])
        return Columns(action=action, **({"next_state": remembered} if remembered else {}))

    def _example(self) -> Columns:
        def sampled(space: spaces.Space) -> Any:
            reader = SpaceReader(space)
            return to_tensors(reader.joined([space.sample() for _ in range(_EXAMPLE_ROWS)]))

        state = Columns(started=torch.zeros(_EXAMPLE_ROWS, dtype=torch.bool))
        if self._agent.frame_stack > 1:
            state["frames"] = _stacks_in(sampled(self._policy.observation_space))
        if self._first_state is not None:
            state["memory"] = map_columns(lambda first: torch.cat([first] * _EXAMPLE_ROWS), self._first_state)
        return Columns(obs=sampled(self._agent.observation_space), **({"state": state} if len(state) > 1 else {}))


@float32_by_default()
def export(run_dir: Path, out: Path | None, name: str | None, best: bool, trust: bool) -> dict[str, Any]:
    import_extra("onnxscript", "treadle export", "onnx")
    agent = _chosen(load(run_dir, best=best, trust=trust), name)
    if not hasattr(agent.policy, "act_on_tensors"):
        raise ConfigError(f"Only a policy from build_policy can be exported, and {type(agent.policy).__name__} is not.")
    acting = _Acting(agent).eval()
    with torch.no_grad():
        inputs, outputs = _named(acting.example), _named(acting.step(acting.example))
    model = _traced(acting, inputs, outputs)
    if any(each.type.tensor_type.shape.dim[0].dim_value for each in model.graph.input):
        log.warning("The network fixes its batch size, as len() of a tensor does, so the model takes one observation.")
        model = _traced(acting, select(inputs, slice(1)), outputs)
    out = out or locate(run_dir)[0] / f"{quote(name or 'agent', safe='')}.onnx"
    save(out, model.SerializeToString())
    return {"model": str(out), "inputs": list(inputs), "outputs": list(outputs)}


def _chosen(loaded: Any, name: str | None) -> Agent:
    agents = getattr(loaded, "agents", {})
    if name is None and not agents:
        return loaded
    if name not in agents:
        raise ConfigError(
            f"Give --agent one of {', '.join(agents)}." if agents else "This run has no --agent to choose."
        )
    return agents[name]


def _traced(acting: _Acting, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> Any:
    level, rows = logging.root.manager.disable, torch.export.Dim("batch")
    logging.disable(logging.WARNING)  # the exporter remarks on its own internals
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            program: Any = torch.onnx.export(
                acting,
                tuple(inputs.values()),
                input_names=list(inputs),
                output_names=list(outputs),
                dynamic_shapes=(tuple({0: rows} for _ in inputs),),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        if "data-dependent" in cause:
            cause = "it branches on a tensor's value. Use torch.where in place of that `if`."
        raise ConfigError(f"ONNX cannot express how this agent acts: {cause}") from error
    finally:
        logging.disable(level)
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # tracebacks, with the paths of this machine
    return model


def _named(columns: Columns) -> dict[str, Tensor]:
    return {".".join(path): column for path, column in leaves(columns)}


def _either(started: Tensor, later: Tensor, first: Tensor) -> Tensor:
    chosen = started.view(-1, *[1] * (later.ndim - 1))
    if later.is_floating_point():
        return torch.where(chosen, later, first)
    return torch.where(chosen, later.long(), first.long()).to(later.dtype)  # runtimes lack Where for small integers


def _stacked(obs: Any, stacks: Any, started: Tensor, padding: FramePadding) -> Any:
    if isinstance(obs, dict):
        return Columns({k: _stacked(v, stacks[k], started, padding) if k in stacks else v for k, v in obs.items()})
    earlier = torch.zeros_like(obs) if padding == "zeros" else obs
    return torch.cat([_either(started, stacks[:, 1:], earlier[:, None]), obs[:, None]], dim=1)


def _stacks_in(obs: Any) -> Any:
    return Columns({k: _stacks_in(v) for k, v in obs.items() if k not in NOT_STACKED}) if isinstance(obs, dict) else obs


def _env_action(space: spaces.Space, action: Tensor) -> Any:
    """`to_env_actions` for tensors."""
    parts = list(leaf_spaces(space))
    if space.shape is None:
        pieces = action.split([torch.Size(leaf.shape).numel() for _, leaf in parts], dim=1)
        pairs = zip(parts, pieces, strict=True)
        return nest((path, _env_action(leaf, piece.reshape(-1, *leaf.shape))) for (path, leaf), piece in pairs)
    if isinstance(space, spaces.Box):
        low, high = (torch.tensor(bound, dtype=action.dtype) for bound in (space.low, space.high))
        action = torch.minimum(torch.maximum(action if space.dtype.kind == "f" else action.round(), low), high)
    return action.to(getattr(torch, str(space.dtype)))
