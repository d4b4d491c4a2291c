"""Stages that act in environments."""

from collections import deque
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from pydantic import create_model

from engine.config.schedules import value_at
from engine.config.schema import setting
from engine.config.types import Scheduled, Settings
from engine.data.batch import make_batch, to_arrays
from engine.data.columns import Columns
from engine.envs.agents import AgentEnvs
from engine.envs.make import Envs
from engine.errors import ConfigError
from engine.notices import log
from engine.runner.context import Context, set_lazy
from engine.runner.declaration import Middleware
from engine.runner.marks import Mark
from engine.runner.roles import Role
from engine.runner.stage import stage
from engine.runner.task import task
from middleware import flow
from middleware.collect.agent_rollout import rollout_of
from middleware.collect.episodes import Pieces, ended_episodes, padded, pieces_from_state, pieces_to_state
from middleware.collect.rollout import Collected, Rollout
from policies.core.contract import Policy
from policies.core.group import PolicyGroup
from policies.core.settings import CollectSettings

_LONGEST_EPISODE = 100_000


def collected_in(envs: Envs | AgentEnvs) -> list[Mark]:
    """The marks of what is collected in these environments."""
    return [Mark.COLLECTED, Mark.BY_POLICY] if isinstance(envs, AgentEnvs) else [Mark.COLLECTED]


def refuse_endless_episodes(rollout: Rollout, needed_by: str) -> None:
    if max(rollout.lengths) > _LONGEST_EPISODE:
        raise ConfigError(
            f"An episode has run for over {_LONGEST_EPISODE:,} steps, and {needed_by} needs it to end. "
            "Give it a time limit: for a Gymnasium id, set env.kwargs.max_episode_steps."
        )


def log_figures(ctx: Context, figures: Mapping[str, list[float]], suffix: str = "") -> None:
    for name, values in figures.items():
        ctx.metrics.setdefault(f"collect/{name}{suffix}", []).extend(values)


def log_info(ctx: Context, envs: Envs) -> None:
    for key, values in envs.take_info().items():
        ctx.metrics.setdefault(f"info/{key}", []).extend(values)


class _Collector:
    def __init__(self, cfg: Mapping[str, Any], policy: Policy | PolicyGroup, envs: Envs | AgentEnvs) -> None:
        self._policy, self._envs = policy, envs
        self._settings = CollectSettings.check(setting(cfg, "policy.collect", None), "policy.collect")
        self._gamma = setting(cfg, "policy.discount_factor", None)
        if self._gamma is None and not isinstance(policy, PolicyGroup):
            self._gamma = policy.cfg.discount_factor

    def on_start(self, ctx: Context) -> None:
        self._policy.prepare()

    def state_dict(self) -> dict[str, Any]:
        return {"rollout": self._rollout.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._rollout.load_state_dict(state["rollout"])

    @cached_property
    def _rollout(self) -> Any:
        return rollout_of(self._policy, self._envs, self._gamma)

    def _exploration(self, ctx: Context) -> dict[str, float]:
        return {**self._policy.exploration(ctx.env_step), **(ctx.collect_kwargs or {})}

    def _count(self, ctx: Context, collected: Collected) -> Columns:
        """Put these steps on the context's counters, and return their fragment."""
        ctx.env_step += collected.steps
        ctx.env_episode += len(collected.figures.get("return", ()))
        log_figures(ctx, collected.figures)
        if isinstance(self._envs, Envs):
            log_info(ctx, self._envs)
        return collected.fragment


@stage(roles=[Role.COLLECTOR], writes=["trajectories"], adds=lambda envs: [*collected_in(envs), Mark.FRAGMENTS])
class StepCollector(_Collector):
    """Steps each environment `policy.collect.steps_per_env` times, into the [T, envs] batch `ctx.trajectories`.

    With a `PolicyGroup`, that holds such a batch for each policy, of [T, envs * its agents].
    """

    def __init__(self, cfg: Mapping[str, Any], policy: Policy | PolicyGroup, envs: Envs | AgentEnvs) -> None:
        super().__init__(cfg, policy, envs)
        if self._settings.episodes is not None:
            raise ConfigError("policy.collect.episodes is set, but StepCollector counts steps. Use EpisodeCollector.")
        # Stages join one fragment to the next, so once the column `restarted` has appeared it must stay.
        self._marks_restarts = False

    def __call__(self, ctx: Context) -> None:
        exploration, rollout = self._exploration(ctx), self._rollout
        fragment = self._count(ctx, rollout.collect(self._settings.steps_per_env, exploration))
        if rollout.restarted or self._marks_restarts:
            for each in flow.fragments_in(fragment):
                each["restarted"] = each["valid"] & False
                each["restarted"][:1] |= rollout.restarted
            rollout.restarted, self._marks_restarts = False, True
        set_lazy(ctx, "trajectories", fragment, make_batch)
        for name, value in exploration.items():
            if name != "params":
                ctx.log(f"collect/{name}", value)

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "marks_restarts": self._marks_restarts}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._marks_restarts = state["marks_restarts"]


@stage(roles=[Role.COLLECTOR], writes=["episodes"], adds=collected_in)
class EpisodeCollector(_Collector):
    """Puts whole episodes, padded to [episodes, T], in `ctx.episodes`. Unfinished ones go on in the next call.

    It gives `policy.collect.episodes` of them if that is set, and else enough to hold `policy.collect.steps_per_env`
    steps for each environment.
    """

    def __init__(self, cfg: Mapping[str, Any], policy: Policy, envs: Envs) -> None:
        super().__init__(cfg, policy, envs)
        self._unfinished: Pieces = [[] for _ in range(envs.num_envs)]
        self._ready: deque[Columns] = deque()

    def __call__(self, ctx: Context) -> None:
        exploration, rollout = self._exploration(ctx), self._rollout
        wanted = self._settings.episodes
        missing = (wanted or self._settings.steps_per_env * self._envs.num_envs) - len(self._ready)
        transitions = []
        while missing > 0:
            before = len(rollout.finished)
            transitions.append(rollout.step(True, exploration))
            missing -= sum(1 if wanted else episode.length for episode in rollout.finished[before:])
            refuse_endless_episodes(rollout, "EpisodeCollector")
        if rollout.restarted:
            rollout.restarted, self._unfinished = False, [[] for _ in self._unfinished]
        if transitions:
            self._ready += ended_episodes(self._unfinished, self._count(ctx, rollout.collected(transitions)))
        episodes = [self._ready.popleft() for _ in range(wanted or len(self._ready))]
        ctx.episodes = padded(episodes)

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "unfinished": pieces_to_state(self._unfinished), "ready": list(self._ready)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._unfinished = pieces_from_state(state["unfinished"])
        self._ready = deque(to_arrays(episode) for episode in state["ready"])


@stage(roles=[Role.COLLECTOR], writes=["collect_kwargs"], forbids=Mark.COLLECTED)
def exploration_schedule(**schedules: Any) -> Middleware:
    """Explore by these schedules in place of `policy.explore`, such as `epsilon=[[0, 1], [1000, 0.1]]`."""
    fields: dict[str, Any] = dict.fromkeys(schedules, (Scheduled, ...))
    checked = dict(create_model("Schedules", __base__=Settings, **fields).check(schedules, "exploration_schedule"))

    def explore(ctx: Context) -> None:
        values = {name: value_at(schedule, ctx.env_step) for name, schedule in checked.items()}
        ctx.collect_kwargs = {**(ctx.collect_kwargs or {}), **values}

    return explore


class _Ladder:
    def __init__(self, policy: Policy | PolicyGroup, steepness: float) -> None:
        self._policy, self._collectors, self._index = policy, task.settings.run.collectors, task.router.index
        self._exponent = 1 + steepness * self._index / max(self._collectors - 1, 1)

    def on_start(self, ctx: Context) -> None:
        if self._collectors < 2:
            log.warning("The epsilon ladder has one rung. Set run.collectors to 2 or more.")

    def __call__(self, ctx: Context) -> None:
        policy, exponent = self._policy, self._exponent
        values = {**policy.exploration(ctx.env_step), **(ctx.collect_kwargs or {})}
        rung = {name: value**exponent for name, value in values.items() if name.partition("/")[0] == "epsilon"}
        if not rung:
            raise ConfigError(f"epsilon_ladder needs an epsilon, and {type(policy).__name__} has none. Take it out.")
        ctx.collect_kwargs = {**values, **rung}
        for name, value in rung.items():
            ctx.log(f"roles/collector-{self._index}/{name}", value)


@stage(roles=[Role.COLLECTOR], writes=["collect_kwargs"], forbids=Mark.COLLECTED)
def epsilon_ladder(policy: Policy | PolicyGroup, steepness: float) -> Middleware:
    """Give each collector its own epsilon (Horgan 2018), from the policy's down to that ** (1 + steepness)."""
    return _Ladder(policy, steepness)
