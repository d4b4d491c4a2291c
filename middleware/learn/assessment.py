"""Policy checkpoints (Fujimoto 2023): the policy that is evaluated is the one whose worst episode was best."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, cast

from engine import Columns, ConfigError, Context, Mark, Middleware, Role, stage, task
from middleware import fresh_rows
from policies import BuiltPolicy, Policy

_READ = ("reward", "terminated", "truncated", "restarted", "candidate")


class _Assessor:
    def __init__(self, policy: BuiltPolicy) -> None:
        self._policy, self._settings = policy, policy.cfg.assessment
        self._unfinished: dict[int, tuple[int, float]] = {}  # by environment, who began its episode, and the return
        self._returns: list[float] = []  # of the present candidate
        self._best = -math.inf  # the checkpoint's worst return
        self._is_long = False

    def __call__(self, ctx: Context) -> Iterator[None]:
        rows = fresh_rows(ctx, _READ)
        ended = [] if rows is None else list(self._ended(rows))
        candidate = int(self._policy.model.candidates) if ended else None
        is_over = any(self._concludes(ctx, by, value) for by, value in ended if by == candidate)
        yield  # the next candidate has learned from these episodes too
        if is_over:
            self._returns = []
            with self._policy.acting():
                self._policy.model.next_candidate()

    def state_dict(self) -> dict[str, Any]:
        unfinished = {stream: list(episode) for stream, episode in self._unfinished.items()}
        best = None if self._best == -math.inf else self._best
        return {"unfinished": unfinished, "returns": self._returns.copy(), "best": best, "is_long": self._is_long}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._unfinished = {stream: (by, value) for stream, (by, value) in state["unfinished"].items()}
        self._returns, self._is_long = list(state["returns"]), state["is_long"]
        self._best = -math.inf if state["best"] is None else state["best"]

    def _concludes(self, ctx: Context, candidate: int, episode_return: float) -> bool:
        """Whether this episode ends the assessment. Before the first candidate the actor plays, and is not judged."""
        if not candidate:
            return ctx.train_iter > 0
        if not self._is_long and ctx.train_iter >= self._settings.short_updates:
            self._is_long = True  # a bar that one lucky episode has set is hard to pass in many
            self._best -= self._settings.leniency * abs(self._best) if self._best > -math.inf else 0
        self._returns.append(episode_return)
        if episode_return < self._best:
            return True
        if len(self._returns) < (self._settings.episodes if self._is_long else 1):
            return False
        self._best = min(self._returns)
        ctx.log("assessment/worst_return", self._best)
        with self._policy.acting():
            self._policy.model.keep_candidate()
        return True

    def _ended(self, rows: Columns) -> Iterator[tuple[int, float]]:
        """For each episode that ends here, the candidate that began it, and its return."""
        for row, stream in enumerate(rows.stream.tolist()):
            if stream not in self._unfinished or ("restarted" in rows and rows.restarted[row]):
                self._unfinished[stream] = int(rows.candidate[row]), 0.0
            by, so_far = self._unfinished[stream]
            self._unfinished[stream] = by, so_far + float(rows.reward[row])
            if rows.terminated[row] or rows.truncated[row]:
                yield self._unfinished.pop(stream)


@stage(
    roles=[Role.LEARNER],
    reads=["trajectories|episodes"],
    forbids={Mark.FOLDED: "It sums each step's own reward, so put {by} after it."},
)
def policy_assessor(policy: Policy) -> Middleware:
    """Judge each candidate by its training episodes, as `policy.assessment` says, and keep the best as the checkpoint.

    The model has `candidates`, `next_candidate()` and `keep_candidate()`, and each step has the column `candidate`.
    """
    policy = cast(BuiltPolicy, policy)
    if not hasattr(policy.cfg, "assessment"):
        raise ConfigError(f"policy_assessor needs policy.assessment, which {type(policy).__name__} lacks. Use td7.")
    return task.void() if policy.cfg.assessment is None else _Assessor(policy)
