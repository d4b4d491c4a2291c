"""Measuring a policy's true return, without exploration."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from statistics import fmean, pstdev
from typing import Any

from engine.config.schema import EvalSettings, group
from engine.envs.agents import AgentEnvs
from engine.envs.make import Envs
from engine.notices import Notices
from engine.runner.context import Context
from engine.runner.declaration import Middleware
from engine.runner.roles import Role
from engine.runner.stage import stage
from engine.runner.task import task
from engine.runner.wiring import Wiring
from middleware import flow
from middleware.agent_rollout import rollout_of
from middleware.rollout import Episode, Transition
from middleware.tasks import adapted_to_fresh_tasks
from policies.contract import Policy
from policies.group import PolicyGroup


def play(
    policy: Policy | PolicyGroup, envs: Envs | AgentEnvs, count: int, longest: int, record: bool = False, **acting: Any
) -> Iterator[tuple[Episode, list[Transition]]]:
    """`count` episodes, each with its steps if asked to `record` them.

    Each environment owes a fixed share, since the first episodes to end are the short ones.
    """
    owed = [len(range(index, count, envs.num_envs)) for index in range(envs.num_envs)]
    while playing := {index for index, due in enumerate(owed) if due}:
        # Environments reset together, so one that is cut off waits here for the others.
        rollout = rollout_of(policy, envs)
        steps: dict[int, list[Transition]] = defaultdict(list)
        while playing:
            transition = rollout.step(False, acting)
            for index in playing if record else ():
                steps[index] += [transition] * bool(transition.step.valid[index])
            cut_off = [index for index in playing if rollout.lengths[index] >= longest]
            rollout.finished += [rollout.cut_off(index) for index in cut_off]
            for episode in rollout.finished:
                if episode.env in playing:
                    yield episode, steps.pop(episode.env, [])
                    owed[episode.env] -= 1
                    if episode.env in cut_off or not owed[episode.env]:
                        playing.remove(episode.env)
            rollout.finished.clear()


def evaluate(
    policy: Policy | PolicyGroup, envs: Envs | AgentEnvs, settings: EvalSettings, notices: Notices | None = None
) -> dict[str, float]:
    """Figures over `settings.episodes` fresh episodes: `return`, `return_std`, `length`, and `success` if reported."""
    longest = settings.max_episode_steps
    before: list[Episode] = []
    if not isinstance(policy, PolicyGroup) and policy.adapts_to_tasks:
        before, episodes = _before_and_after_adapting(policy, envs, settings.episodes, longest)
    else:
        episodes = [episode for episode, _ in play(policy, envs, settings.episodes, longest)]
    if any(episode.length >= longest for episode in episodes):
        (notices or Notices()).warn(f"Evaluation cuts episodes off at {longest} steps (eval.max_episode_steps).")
    returns = [episode.reward for episode in episodes]
    figures = {"return": fmean(returns), "return_std": pstdev(returns), "length": fmean(e.length for e in episodes)}
    if any(episode.success is not None for episode in episodes):
        figures["success"] = fmean(bool(episode.success) for episode in episodes)
    if before:
        figures["return_before"] = fmean(episode.reward for episode in before)
    by_agent = [episode.by_agent for episode in episodes if episode.by_agent]
    for agent in dict.fromkeys(agent for each in by_agent for agent in each):
        figures[f"return/{agent}"] = fmean(each[agent] for each in by_agent if agent in each)
    return figures


def _before_and_after_adapting(policy: Policy, envs: Any, tasks: int, longest: int) -> tuple[list[Episode], ...]:
    before, after = [], []
    for params in adapted_to_fresh_tasks(policy, envs, tasks):
        before += [episode for episode, _ in play(policy, envs, 1, longest)]
        after += [episode for episode, _ in play(policy, envs, 1, longest, params=params)]
    return before, after


class _Evaluator:
    def __init__(self, cfg: Mapping[str, Any], policy: Policy | PolicyGroup, envs: Envs | AgentEnvs) -> None:
        self._policy, self._envs, self._settings = policy, envs, group(cfg, "eval", EvalSettings)
        self._notices = Notices()
        self._periods = 0
        self._latest: float | None = None  # of the periodic evaluations

    def on_start(self, ctx: Context) -> None:
        self._stop_if_reached()  # a resumed run may have

    def __call__(self, ctx: Context) -> None:
        every = self._settings.every
        if every is None or ctx.env_step // every == self._periods:
            return
        self._periods = ctx.env_step // every
        self._latest = self._evaluate(ctx, "eval")
        self._stop_if_reached()

    def on_finish(self, ctx: Context) -> None:
        self._evaluate(ctx, "final")

    def state_dict(self) -> dict[str, Any]:
        return {"periods": self._periods, "latest": self._latest}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._periods, self._latest = state["periods"], state["latest"]

    def _stop_if_reached(self) -> None:
        wanted = self._settings.stop_value
        if wanted is not None and self._latest is not None and self._latest >= wanted:
            task.finish = True

    def _evaluate(self, ctx: Context, prefix: str) -> float:
        figures = evaluate(self._policy, self._envs, self._settings, self._notices)
        for name, value in figures.items():
            ctx.log(f"{prefix}/{name}", value)
        ctx.eval_value = figures["return"]
        task.evaluated(figures["return"])
        return figures["return"]


def _wire(wiring: Wiring, arguments: Mapping[str, Any]) -> None:
    flow.needs_own_envs(wiring, arguments["envs"])
    flow.needs_weights(wiring)


@stage(roles=[Role.EVALUATOR], writes=["eval_value"], wire=_wire)
def interaction_evaluator(cfg: Mapping[str, Any], policy: Policy | PolicyGroup, envs: Envs | AgentEnvs) -> Middleware:
    """Put the mean return in `ctx.eval_value` every `eval.every` steps, and once more for the final weights."""
    return _Evaluator(cfg, policy, envs)
