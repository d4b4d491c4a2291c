"""Measuring a policy's true return."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from statistics import fmean, pstdev
from typing import Any, cast

from engine.config.schema import EvalSettings, group
from engine.datasets.spaces import are_alike
from engine.envs.agents import AgentEnvs
from engine.envs.carried import Moments
from engine.envs.make import Envs
from engine.envs.trial import try_out
from engine.errors import ConfigError
from engine.notices import Notices
from engine.runner.context import Context
from engine.runner.declaration import Middleware
from engine.runner.marks import Mark
from engine.runner.roles import Role
from engine.runner.stage import stage
from engine.runner.task import task
from middleware.collect.agent_rollout import rollout_of
from middleware.collect.native_evaluation import compiling_steps
from middleware.collect.rollout import Episode, Transition
from middleware.collect.tasks import adapted_to_fresh_tasks, exploring_by
from policies.core.built import BuiltPolicy
from policies.core.contract import Policy
from policies.core.group import PolicyGroup


def play(
    policy: Policy | PolicyGroup,
    envs: Envs | AgentEnvs,
    count: int,
    longest: int,
    record: bool = False,
    explore: bool = False,
    **acting: Any,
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
            transition = rollout.step(explore, acting)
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


@contextmanager
def own_draws(policy: Policy | PolicyGroup, envs: Envs | AgentEnvs) -> Iterator[None]:
    """Actions that are sampled inside depend on the environments' seed, and leave training's generators alone."""
    with ExitStack() as stack:
        for name, each in policy.items() if isinstance(policy, PolicyGroup) else [("", policy)]:
            if hasattr(each, "rng"):
                stack.enter_context(exploring_by(cast(BuiltPolicy, each), envs.rng(f"actions {name}")))
        yield


def check_fits(policy: Policy | PolicyGroup, envs: Envs | AgentEnvs) -> None:
    """Refuse environments that `eval.env` has given other spaces than the policy's. Bounds may differ."""
    pairs: list[tuple[str, Any, Any]] = [("", policy, envs)]
    if isinstance(policy, PolicyGroup) and isinstance(envs, AgentEnvs):
        if strangers := envs.spaces.keys() - policy.spaces.keys():
            raise ConfigError(f"With eval.env there is an agent {min(strangers)}, which no policy was trained for.")
        pairs = [(f"{agent}'s ", policy.spaces[agent], spaces) for agent, spaces in envs.spaces.items()]
    for whose, trained, evaluated in pairs:
        for name in ("observation_space", "action_space"):
            if hasattr(trained, name) and not are_alike(getattr(trained, name), getattr(evaluated, name)):
                raise ConfigError(
                    f"With eval.env, {whose}{name} is {getattr(evaluated, name)}, but the policy's is "
                    f"{getattr(trained, name)}. eval.env.kwargs and eval.env.wrappers must keep the spaces; the "
                    "second takes the place of all of env.wrappers."
                )


def share_statistics(envs: Envs | AgentEnvs, statistics: list[Moments], notices: Notices) -> None:
    """Give the wrappers that normalise observations the running statistics of training's."""
    if isinstance(envs, Envs) and not envs.use_statistics(statistics):
        names = " and ".join(envs.normaliser_names)
        notices.warn(
            f"Evaluation cannot give {names} the running statistics of training, which has none for it: it starts "
            "afresh. Use policy.normalize."
            if names
            else "Training normalises its observations by running statistics, and evaluation has no wrapper for that."
        )


def evaluate(
    policy: Policy | PolicyGroup,
    envs: Envs | AgentEnvs,
    settings: EvalSettings,
    notices: Notices | None = None,
    env_step: int | None = None,
) -> dict[str, float]:
    """Figures over `settings.episodes` fresh episodes: `return`, `return_std`, `length`, and `success` if reported.

    Unless `settings.deterministic`, the policy explores as it would at `env_step`, by default its own.
    """
    acting: dict[str, Any] = {"explore": not settings.deterministic}
    if not settings.deterministic and env_step is not None:
        acting |= policy.exploration(env_step)
    longest = settings.max_episode_steps
    before: list[Episode] = []
    if not isinstance(policy, PolicyGroup) and policy.adapts_to_tasks:
        learner, own_envs = cast(BuiltPolicy, policy), cast(Envs, envs)
        before, episodes = _before_and_after_adapting(learner, own_envs, settings.episodes, longest, acting)
    else:
        with compiling_steps(policy, envs):
            episodes = _episodes(policy, envs, settings.episodes, longest, **acting)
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


def _episodes(
    policy: Policy | PolicyGroup, envs: Envs | AgentEnvs, count: int, longest: int, **acting: Any
) -> list[Episode]:
    with own_draws(policy, envs) if acting["explore"] else nullcontext():
        return [episode for episode, _ in play(policy, envs, count, longest, **acting)]


def _before_and_after_adapting(
    policy: BuiltPolicy, envs: Envs, tasks: int, longest: int, acting: Mapping[str, Any]
) -> tuple[list[Episode], ...]:
    before, after = [], []
    for params in adapted_to_fresh_tasks(policy, envs, tasks):
        before += _episodes(policy, envs, 1, longest, **acting)
        after += _episodes(policy, envs, 1, longest, params=params, **acting)
    return before, after


class _Evaluator:
    def __init__(self, cfg: Mapping[str, Any], policy: Policy | PolicyGroup, envs: Envs | AgentEnvs) -> None:
        self._policy, self._envs, self._settings = policy, envs, group(cfg, "eval", EvalSettings)
        self._notices = Notices()
        self._periods = 0
        self._latest: float | None = None  # of the periodic evaluations

    def on_start(self, ctx: Context) -> None:
        if self._settings.env.is_set:
            check_fits(self._policy, self._envs)
        policy = cast(BuiltPolicy, self._policy)
        tasks = policy.cfg.collect.tasks if getattr(policy, "adapts_to_tasks", False) else 0
        try_out(self._envs, tasks, self._share_statistics)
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

    def _share_statistics(self) -> None:
        if (statistics := task.wrapper_statistics()) is not None:
            share_statistics(self._envs, statistics, self._notices)

    def _evaluate(self, ctx: Context, prefix: str) -> float:
        self._share_statistics()
        figures = evaluate(self._policy, self._envs, self._settings, self._notices, ctx.env_step)
        for name, value in figures.items():
            ctx.log(f"{prefix}/{name}", value)
        ctx.eval_value = figures["return"]
        task.evaluated(figures["return"])
        return figures["return"]


@stage(roles=[Role.EVALUATOR], writes=["eval_value"], adds=Mark.EVALUATED)
def interaction_evaluator(cfg: Mapping[str, Any], policy: Policy | PolicyGroup, envs: Envs | AgentEnvs) -> Middleware:
    """Put the mean return in `ctx.eval_value` every `eval.every` steps, and once more for the final weights."""
    return _Evaluator(cfg, policy, envs)
