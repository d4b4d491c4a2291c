"""The stage that runs each policy's model of the other agents along its fresh rows, and measures its influence."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.config.schedules import value_at
from engine.data.batch import make_batch, to_arrays, to_tensors
from engine.data.columns import Columns, map_columns, merge_axes, select
from engine.runner.context import Context
from engine.runner.declaration import Middleware
from engine.runner.marks import Mark
from engine.runner.roles import Role
from engine.runner.stage import stage
from policies.core.agent_assignment import OtherAgents
from policies.core.group import PolicyGroup
from policies.losses.influence import influence
from policies.multi_agent.moa import MOA, moa_inputs
from policies.multi_agent.settings import models_others
from policies.on_policy.actor_critic import behaviour_of
from policies.on_policy.blocks import in_blocks

UNSEEN = -1


class _InfluenceEstimator:
    def __init__(self, policies: PolicyGroup) -> None:
        self._seats = policies.seats
        self._policies = {name: policy for name, policy in policies.items() if models_others(policy)}
        self._states: dict[str, Any] = {}  # of each stream's model, after the latest fragment

    def __call__(self, ctx: Context) -> None:
        if ctx.trajectories is None:
            return
        fragments = to_arrays(ctx.trajectories)
        for name, policy in self._policies.items():
            fragment, settings = fragments[name], policy.cfg.influence
            actions, goes_on = self._others_actions(fragments, name)
            follows = np.zeros_like(actions) + UNSEEN
            follows[:-1] = np.where(goes_on[:-1], actions[1:], UNSEEN)
            state_in, measured = self._measure(name, fragment, actions, goes_on)
            fragment["moa"] = Columns(actions=actions, next_actions=follows, state_in=state_in)
            fragment["influence_reward"] = value_at(settings.weight, ctx.env_step) * measured.clip(0, settings.clip)
            if fragment.valid.any():
                ctx.log(f"reward/influence/{name}", measured[fragment.valid].mean())
        ctx.trajectories = make_batch(fragments)

    def state_dict(self) -> dict[str, Any]:
        return {"states": map_columns(np.copy, self._states)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._states = map_columns(np.copy, to_arrays(state["states"]))

    def _others_actions(self, fragments: Columns, name: str) -> tuple[np.ndarray, np.ndarray]:
        """[T, streams, others]: each action that was seen, counting from 0, and whether both agents then go on."""
        own, seat = fragments[name], self._seats[name]
        time, stream = np.indices(own.valid.shape)
        others, actions, goes_on = OtherAgents(fragments, self._seats, seat, time, stream), [], []
        for agent, (_, space) in seat.others.items():
            other = to_arrays(others[agent])
            seen = own.valid & other.valid & own.visible[..., list(seat.spaces).index(agent)]
            actions.append(np.where(seen, other.action - vars(space)["start"], UNSEEN))
            goes_on.append(seen & ~(own.terminated | own.truncated | other.terminated | other.truncated))
        return np.stack(actions, -1), np.stack(goes_on, -1)

    @torch.no_grad()
    def _measure(self, name: str, fragment: Columns, actions: np.ndarray, counted: np.ndarray) -> tuple[Any, Any]:
        """The model's state before each row, and the row's influence on those who are `counted`."""
        policy, layout = self._policies[name], fragment.valid.shape
        own = {column: fragment[column] for column in ("obs", "action", "behaviour")}
        rows = policy.normalized(policy.on_device(merge_axes(Columns(own, others=actions, counted=counted))))
        model, inputs = policy.model.other_agents, moa_inputs(policy, rows.obs, rows.action, rows.others)
        policy.set_training(False)
        state_in = self._run_along(name, fragment, model.encode(inputs).unflatten(0, layout))
        rows["state"] = merge_axes(state_in)
        return to_arrays(state_in), in_blocks(policy, "influence", _influence, rows).influence.reshape(layout)

    def _run_along(self, name: str, fragment: Columns, encoded: Tensor) -> Columns:
        policy = self._policies[name]
        model, states = policy.model.other_agents, []
        if name not in self._states or ("restarted" in fragment and fragment.restarted[0].any()):
            blank = select(to_arrays(model.initial_state()), None)
            self._states[name] = map_columns(lambda part: part.repeat(encoded.shape[1], 0), blank)
        state = policy.on_device(self._states[name])
        # An episode starts from zeros, and an agent is absent only between its episodes.
        kept = to_tensors(fragment.valid & ~fragment.terminated & ~fragment.truncated).to(policy.device)
        for step, keep in zip(encoded, kept.unsqueeze(2), strict=True):
            states.append(state)
            state = {key: part * keep for key, part in model.remember(step, state)[1].items()}
        self._states[name] = to_arrays(state)
        return map_columns(lambda *parts: torch.stack(parts), *states)


def _influence(policy: MOA, rows: Columns) -> dict[str, Tensor]:
    model, inputs = policy.model.other_agents, moa_inputs(policy, rows.obs, rows.action, rows.others)
    own_log_probs = vars(behaviour_of(policy, rows))["scores"].log_softmax(1)
    taken = inputs.own.clamp(0, model.own_count - 1)  # a row that is not valid holds any number
    each = [
        influence(predicted, own_log_probs, taken, policy.cfg.influence.divergence)
        for predicted in model.counterfactuals(inputs, rows.state)
    ]
    return {"influence": (torch.stack(each, 1) * rows.counted).sum(1)}


@stage(
    roles=[Role.COLLECTOR],
    reads=["trajectories"],
    writes=["trajectories"],
    requires={Mark.BY_POLICY: "Collect with a PolicyGroup, in make_agent_envs(cfg)."},
    forbids={Mark.EXCHANGED: "It follows each collector's own episodes, so put it before {by}."},
)
def influence_estimator(policies: PolicyGroup) -> Middleware:
    """Give the fragment of each policy that models the others its `influence_reward`, and in `moa` what it learns from.

    The policy adds that reward as it postprocesses, so returns that are logged are the environment's own.
    """
    return _InfluenceEstimator(policies)
