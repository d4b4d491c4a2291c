"""One row for each step of a team, in place of one for each of its agents."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from engine import (
    Columns,
    ConfigError,
    Context,
    Mark,
    Middleware,
    Role,
    concatenate,
    make_batch,
    map_columns,
    select,
    setting,
    stage,
    to_arrays,
)
from middleware import flow
from policies import BuiltPolicy


def team_rows(fragment: Columns, agents: int, gamma: float) -> Columns:
    """A [T, envs * agents] fragment as a [T, envs] one."""
    rows = map_columns(lambda column: column.reshape(len(column), -1, agents, *column.shape[2:]), fragment)
    present = rows.valid
    valid = present.any(2)
    terminated = valid & (rows.terminated | ~present).all(2)
    ended = valid & (rows.terminated | rows.truncated | ~present).all(2)
    team = Columns(
        rows,
        valid=valid,
        present=present,
        # At a time limit, the value is that of going on, and so with those whom the same limit stopped.
        next_present=present & ~rows.terminated & (~rows.truncated | ended[..., None]),
        reward=(rows.reward * present).mean(2),
        terminated=terminated,
        truncated=ended & ~terminated,
        discount=np.float32(gamma) * ~terminated,
    )
    if "restarted" in rows:
        team["restarted"] = rows.restarted.any(2)
    return Columns(team, **{name: rows[name][..., 0] // agents for name in ("stream", "streams") if name in rows})


def _awaited(team: Columns) -> np.ndarray:
    """For each row and agent, whether it is absent from an episode that goes on, and so may join next."""
    return (team.valid & ~team.terminated & ~team.truncated)[..., None] & ~team.present


def add_newcomers(team: Columns) -> None:
    """In place. An agent that first moves in a row belongs to the state that the row before led to."""
    time, env, agent = np.nonzero(_awaited(team)[:-1] & team.present[1:])

    def with_first_sights(next_obs: np.ndarray, obs: np.ndarray) -> np.ndarray:
        next_obs = next_obs.copy()
        next_obs[time, env, agent] = obs[time + 1, env, agent]
        return next_obs

    if len(time):
        team.next_present[time, env, agent] = True
        team["next_obs"] = map_columns(with_first_sights, team.next_obs, team.obs)


class _Joiner:
    """A fragment's last row waits for the next fragment, if an agent might have joined after it."""

    def __init__(self, agents: int, gamma: float) -> None:
        self._agents, self._gamma = agents, gamma
        self._waiting: dict[int, Columns] = {}  # by a fragment's first stream, since collectors take turns

    def __call__(self, ctx: Context) -> None:
        if ctx.trajectories is None:
            return
        team = team_rows(to_arrays(ctx.trajectories), self._agents, self._gamma)
        first = flow.first_stream(team)
        waiting = self._waiting.pop(first, None)
        if waiting is not None and not np.any(team.get("restarted", False)):
            team = concatenate([Columns({name: waiting[name] for name in team}), team])
        add_newcomers(team)
        last = select(team, np.s_[-1:])
        if (waits := _awaited(last).any(2)).any():
            self._waiting[first] = Columns(map_columns(np.copy, last), valid=waits)
            team.valid[-1:] &= ~waits
        ctx.trajectories = make_batch(team)

    def state_dict(self) -> dict[str, Any]:
        return {"waiting": dict(self._waiting)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._waiting = {first: to_arrays(row) for first, row in state["waiting"].items()}


@stage(roles=[Role.LEARNER], reads=["trajectories"], writes=["trajectories"], forbids=Mark.STORED)
def team_joiner(cfg: Mapping[str, Any], policy: BuiltPolicy) -> Middleware:
    """Within `for_policy`, join the rows of the policy's agents, so that replay stores the steps of their team.

    `obs`, `action` and `next_obs` gain an axis of agents, and `present` and `next_present` say who has a part in each
    observation. The reward is the agents' mean, and the team's episode ends with that of its last agent.
    """
    if (seat := getattr(policy, "seat", None)) is None or seat.turn_based:
        raise ConfigError("team_joiner needs one policy's agents, which act at once. Place it before data_pusher.")
    if setting(cfg, "policy.nstep", 1) != 1:
        raise ConfigError(
            "policy.nstep: the steps of a team cannot be folded, since its agents may change. Set it to 1."
        )
    if (setting(cfg, "reward_model.type", None) or "none") != "none":
        raise ConfigError("reward_model pays one agent, and this policy trains on the steps of a team. Unset it.")
    return _Joiner(len(seat.agents), policy.cfg.discount_factor)
