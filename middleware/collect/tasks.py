"""Collecting for meta-learning: rounds of episodes in one task, with the policy adapting between them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, cast

import numpy as np

from engine.data.batch import make_batch
from engine.data.columns import Columns, concatenate, row_count
from engine.data.layouts import pad_rows, stream_rows
from engine.envs.make import Envs
from engine.envs.tasks import check_offers_tasks, fresh_tasks
from engine.errors import ConfigError
from engine.runner.context import Context
from engine.runner.marks import Mark
from engine.runner.roles import Role
from engine.runner.stage import stage
from engine.runner.task import task
from middleware.collect.collectors import collected_in, log_figures, log_info, refuse_endless_episodes
from middleware.collect.rollout import Episode, Rollout, figures_of, fragment_of
from policies.core.adaptation import Params
from policies.core.built import BuiltPolicy
from policies.core.contract import Policy


class Round(NamedTuple):
    rows: Columns  # one whole episode after another
    episodes: list[Episode]
    steps: int  # with those that some environments took while they waited for the others


def play_round(policy: BuiltPolicy, envs: Envs, count: int, params: Params | None) -> Round:
    """`count` fresh episodes, exploring. Each environment owes a fixed share, since the first to end are short."""
    rollout, owed = Rollout(policy, envs), np.bincount(np.arange(count) % envs.num_envs, minlength=envs.num_envs)
    transitions, wanted, episodes = [], [], []
    while owed.any():
        wanted.append(owed > 0)
        transitions.append(rollout.step(True, {"params": params}))
        for episode in rollout.finished:
            if owed[episode.env]:
                owed[episode.env] -= 1
                episodes.append(episode)
        rollout.finished.clear()
        refuse_endless_episodes(rollout, "adapting")
    fragment = fragment_of(transitions, policy.cfg.discount_factor)
    rows, _ = stream_rows(Columns(fragment, valid=fragment.valid & wanted), time_axis=0)
    return Round(rows, episodes, int(fragment.valid.sum()))


def labelled(rows: Columns, number: int, adaptation: int) -> Columns:
    return Columns(rows, task=np.full(row_count(rows), number), adaptation=np.full(row_count(rows), adaptation))


def adapted(policy: BuiltPolicy, rows: Columns, params: Params | None) -> Params:
    """The weights after one more step, on a round that was played with `params`."""
    return policy.adapt(policy.postprocess_trajectory(make_batch(labelled(rows, 0, 0))), params)


def adapt_in(policy: BuiltPolicy, envs: Envs, episodes: int, steps: int) -> tuple[Params | None, list[Round]]:
    """The weights after `steps` steps in the environments' present task, and the round that each step was on."""
    params, rounds = None, []
    for _ in range(steps):
        rounds.append(play_round(policy, envs, episodes, params))
        params = adapted(policy, rounds[-1].rows, params)
    return params, rounds


def adapted_to_fresh_tasks(policy: BuiltPolicy, envs: Envs, count: int) -> Iterator[Params | None]:
    """For evaluation: the weights adapted to each of `count` tasks, while the environments are set to it."""
    for _ in fresh_tasks(envs, count):
        with exploring_by(policy, envs.rng("exploration")):
            params, _ = adapt_in(policy, envs, policy.cfg.collect.episodes, policy.cfg.learn.inner_steps)
        yield params


@contextmanager
def exploring_by(policy: BuiltPolicy, rng: np.random.Generator) -> Iterator[None]:
    """Leave the policy's own generator as it is, so that evaluating does not change what is learned."""
    own, policy.rng = policy.rng, rng
    try:
        yield
    finally:
        policy.rng = own


@stage(
    roles=[Role.COLLECTOR],
    writes=["episodes"],
    forbids={"collect_kwargs": "It explores as the policy does, so take {by} out."},
    adds=lambda envs: [*collected_in(envs), Mark.ADAPTED_TO],
)
class TaskCollector:
    """Draws `policy.collect.tasks` tasks, and in each plays a round before every inner step and one after the last.

    A round is `policy.collect.episodes` episodes. All go in `ctx.episodes`, with the columns `task` and `adaptation`,
    which is the number of steps taken before that round.
    """

    def __init__(self, cfg: Mapping[str, Any], policy: Policy, envs: Envs) -> None:
        if not policy.adapts_to_tasks:
            raise ConfigError(
                f"TaskCollector needs a policy that adapts to an environment's tasks, and {type(policy).__name__} "
                "does not. Use MAMLPolicy, or one derived from it."
            )
        check_offers_tasks(envs)
        self._policy = policy = cast(BuiltPolicy, policy)
        self._envs = envs
        self._tasks, self._episodes = policy.cfg.collect.tasks, policy.cfg.collect.episodes
        if self._episodes < envs.num_envs:
            raise ConfigError(
                f"A round has {self._episodes} episodes (policy.collect.episodes), so some of the {envs.num_envs} "
                f"environments would step for nothing. Set env.num_envs={self._episodes} or fewer."
            )

    def on_start(self, ctx: Context) -> None:
        self._policy.prepare()

    def __call__(self, ctx: Context) -> None:
        policy, envs, parts = self._policy, self._envs, []
        for number, _ in enumerate(fresh_tasks(envs, self._tasks), start=task.router.index * self._tasks):
            params, rounds = adapt_in(policy, envs, self._episodes, policy.cfg.learn.inner_steps)
            rounds.append(play_round(policy, envs, self._episodes, params))
            parts += [labelled(each.rows, number, adaptation) for adaptation, each in enumerate(rounds)]
            _count(ctx, rounds)
        log_info(ctx, envs)
        rows = concatenate(parts)
        ends = np.flatnonzero(rows.terminated | rows.truncated)
        ctx.episodes = make_batch(pad_rows(rows, np.diff(ends, prepend=-1)))


def _count(ctx: Context, rounds: list[Round]) -> None:
    ctx.env_step += sum(each.steps for each in rounds)
    ctx.env_episode += sum(len(each.episodes) for each in rounds)
    for suffix, played in (("_before", rounds[0]), ("", rounds[-1])):
        log_figures(ctx, figures_of(played.episodes), suffix)
