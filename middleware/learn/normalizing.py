"""The stage that keeps a policy's normaliser up to date."""

from collections.abc import Iterator, Mapping
from typing import Any, cast

import numpy as np

from engine.data.columns import Columns, select
from engine.data.layouts import last_of_stream, stream_rows, valid_of
from engine.data.moments import moments_of
from engine.data.returns import discounted_returns
from engine.data.transfers import device_of, opened, to_host
from engine.notices import log
from engine.runner import rules
from engine.runner.context import Context
from engine.runner.coordinator import Shared
from engine.runner.declaration import Middleware
from engine.runner.marks import Mark
from engine.runner.roles import Role
from engine.runner.stage import stage
from engine.runner.task import task
from engine.runner.wiring import Wiring
from middleware import flow
from policies.core.built import BuiltPolicy
from policies.core.contract import Policy

_FOR_RETURNS = {"reward", "terminated", "truncated", "valid", "restarted", "stream"}


class _NormalizerUpdater:
    def __init__(self, policy: Policy) -> None:
        assert policy.normalizer is not None
        self._normalizer, self._gamma = policy.normalizer, cast(BuiltPolicy, policy).cfg.discount_factor
        self._unfinished: dict[int, np.ndarray] = {}  # each environment's return so far, by a fragment's first stream
        self.may_start_fresh = policy.normalizer.is_optional

    def __call__(self, ctx: Context) -> Iterator[None]:
        name, batch = flow.collected(ctx)
        if batch is None:
            return
        normalizer, columns = self._normalizer, opened(batch)
        valid = valid_of(columns)
        needed = Columns({key: columns[key] for key in columns.keys() & _FOR_RETURNS if normalizer.scales_rewards})
        needed["moments"] = {path: moments_of(box, valid) for path, box in normalizer.boxes_of(columns["obs"]).items()}
        needed = needed if device_of(needed) is None else to_host(needed)
        if normalizer.scales_rewards and valid_of(needed).any():
            normalizer.count_returns(self.returns(needed, name))
        yield  # training must see the observations as the collectors' policy did, or PPO's ratio would start off 1
        normalizer.count_moments(needed["moments"])

    def state_dict(self) -> dict[str, Any]:
        return {"unfinished": {first: returns.copy() for first, returns in self._unfinished.items()}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._unfinished = {first: np.array(returns) for first, returns in state["unfinished"].items()}

    def returns(self, columns: Columns, field: str) -> np.ndarray:
        """At each step, the sum of its episode's rewards so far, with the older ones discounted."""
        needed = Columns(reward=columns.reward, ended=columns.terminated | columns.truncated, valid=valid_of(columns))
        rows, stream = stream_rows(needed, flow.TIME_AXIS[field])
        before = self._so_far(columns) if field == "trajectories" else np.zeros(len(columns.reward), np.float32)
        last = last_of_stream(stream)
        first = np.roll(last, 1)
        reward = rows.reward + np.where(first, self._gamma * before[stream], 0)
        follows = ~np.roll(last | rows.ended, 1)
        returns = discounted_returns(reward[::-1], np.full(len(reward), self._gamma), follows[::-1])[::-1]
        before[stream[last]] = np.where(rows.ended, 0, returns)[last]
        return returns

    def _so_far(self, fragment: Columns) -> np.ndarray:
        first, envs = flow.first_stream(fragment), fragment.reward.shape[1]
        if len(self._unfinished.get(first, ())) != envs:
            self._unfinished[first] = np.zeros(envs, np.float32)
        if "restarted" in fragment:
            self._unfinished[first][fragment.restarted[0]] = 0
        return self._unfinished[first]


def count_recorded(policy: Policy, rows: Columns) -> None:
    """Give the policy's normaliser, if it has one, the statistics of a dataset's rows."""
    if (normalizer := policy.normalizer) is None:
        return
    normalizer.count_observations(normalizer.boxes_of(rows.obs))
    if normalizer.scales_rewards:
        normalizer.count_returns(_NormalizerUpdater(policy).returns(select(rows, np.s_[:, None]), "trajectories"))


def note_counted(wiring: Wiring, policy: Policy) -> None:
    """The current stage keeps this policy's statistics."""
    if _note(policy) in wiring.notes:
        wiring.refuse("would count each step a second time", "Use it once for each policy.")
    if policy.normalizer is not None:
        wiring.notes[_note(policy)] = wiring.slot.name


def _note(policy: Policy) -> str:
    return rules.note_on(policy.normalizer, Mark.STORED)  # update_loop refuses to repeat a stage that stores data


def needs_normalizer_updater(wiring: Wiring, policy: Policy) -> None:
    """Refuse to train a policy whose statistics would never move."""

    def check() -> None:
        if policy.normalizer is None or _note(policy) in wiring.notes:
            return
        name, fix = type(policy).__name__, "Put normalizer_updater(policy) after the collector and its exchanger"
        if not policy.normalizer.is_optional:
            wiring.refuse(
                f"serves a {name} with policy.normalize set, but nothing updates its statistics",
                f"{fix}, or unset policy.normalize.",
            )
        log.warning(
            f"{name}'s actor and critic share layers, and nothing scales its rewards, so the critic's loss may drown "
            f"the actor's. {fix}, or set policy.normalize.rewards=false."
        )

    wiring.at_end(check)


def _wire(wiring: Wiring, arguments: Mapping[str, Any]) -> None:
    policy = arguments["policy"]
    wiring.slot.roles = frozenset([Role.LEARNER])
    if policy.normalizer is None:
        return
    note_counted(wiring, policy)
    name = wiring.fresh_field()
    if policy.normalizer.scales_rewards and (folder := wiring.read(name).marks.get(Mark.FOLDED)):
        wiring.refuse(
            f"needs each step's own reward, but {folder} has summed those in ctx.{name}",
            f"Put {folder} after it.",
        )


@stage(wire=_wire)
def normalizer_updater(policy: Policy) -> Middleware:
    """On the learner, count each fresh step once in the statistics that `policy.normalize` asks for, if it asks.

    Rewards count at once, and observations when the later stages have run.
    """
    normalizer = policy.normalizer
    if normalizer is None:
        return task.void()
    if policy.tolerates_lag:  # A3C's collectors get only the model from shared memory
        channel = Shared(normalizer.get_statistics, normalizer.set_statistics, [Role.COLLECTOR])
        task.coordinator.shared[f"normalizer-{len(task.coordinator.shared)}"] = channel
    return _NormalizerUpdater(policy)
