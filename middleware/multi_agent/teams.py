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
    make_batch,
    map_columns,
    setting,
    stage,
    to_arrays,
)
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
    agents, gamma = len(seat.agents), policy.cfg.discount_factor

    def join(ctx: Context) -> None:
        if ctx.trajectories is not None:
            ctx.trajectories = make_batch(team_rows(to_arrays(ctx.trajectories), agents, gamma))

    return join
