"""Model-based meta-policy optimisation (Clavera 2018): the members of a dynamics ensemble are MAML's tasks."""

from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from engine.config.schema import EngineSettings, group, setting
from engine.data.batch import make_batch
from engine.data.columns import Columns, concatenate, select, stack
from engine.data.layouts import stream_rows
from engine.data.returns import discount_of
from engine.errors import ConfigError
from engine.replay.buffer import ReplayBuffer
from engine.runner.context import Context
from engine.runner.declaration import Middleware, declaration_of
from engine.runner.marks import Mark
from engine.runner.roles import Role
from engine.runner.stage import stage
from engine.runner.task import task
from engine.runner.wiring import Wiring
from middleware.collect.tasks import adapted, labelled
from middleware.model_based.dynamics import DynamicsEnsemble, filled_slots, is_held_out
from middleware.model_based.env_functions import KnownRules
from middleware.model_based.settings import MbMpoSettings
from policies.core.adaptation import Params
from policies.core.built import BuiltPolicy
from policies.core.contract import Policy


class ModelTasks:
    """An ensemble that is fitted to replay, as the `mb_mpo` group says. Each of its elites is a task to act in."""

    checkpoint_name = "model_tasks"

    def __init__(self, cfg: Mapping[str, Any], buffer_: ReplayBuffer, policy: Policy) -> None:
        if not policy.adapts:
            raise ConfigError(f"mb_mpo adapts to each model, and {type(policy).__name__} cannot. Use MBMPOPolicy.")
        policy = cast(BuiltPolicy, policy)
        self._settings = settings = group(cfg, "mb_mpo", MbMpoSettings)
        self.buffer, self._policy, self.rng = buffer_, policy, task.rng("model tasks")
        self._rules = KnownRules("mb_mpo", settings.reward, settings.terminated, policy.action_space)
        spaces, seed = (policy.observation_space, policy.action_space), EngineSettings.of(cfg).seed
        steps = setting(cfg, "policy.collect.steps_per_env", 1) * policy.runtime.num_envs
        self.ensemble = DynamicsEnsemble(*spaces, settings.model, seed, self.rng, self._rules.learns_reward, steps)
        self.starts: np.ndarray | None = None  # the real states that rollouts begin in; None until the first fit

    def fit(self) -> dict[str, float]:
        """Its figures, or none while replay has too few rows to hold some out."""
        slots = filled_slots(self.buffer)
        held_out = is_held_out(slots, self._settings.held_out_share)
        if held_out.all() or not held_out.any():
            return {}
        real = self.buffer.gather(slots)
        self._rules.check_against(real)
        initial = self.buffer.rings.episode_step(slots) == 0
        if self._settings.starts == "visited":
            self.starts = real.obs
        elif initial.any() or self.starts is None:  # in a long episode, replay may have lost the last of them
            self.starts = real.obs[initial] if initial.any() else real.obs
        return self.ensemble.fit(select(real, ~held_out), select(real, held_out))

    def imagine(self, params: list[Params] | None) -> list[Columns]:
        """A round for each task, with its own of `params`. All step as one batch, in which ended rollouts wait."""
        assert self.starts is not None
        settings, policy, rules = self._settings, self._policy, self._rules
        members = np.repeat(self.ensemble.elites, settings.rollouts)
        obs = self.starts[self.rng.integers(len(self.starts), size=len(members))]
        steps, going = list[Columns](), np.ones(len(obs), bool)
        while going.any():
            action, _, extras = policy.compute_actions(obs, params=params)
            next_obs, predicted = self.ensemble.step(obs, action, members)
            reward = predicted if rules.learns_reward else rules.reward(obs, action, next_obs)
            terminated = rules.terminated(obs, action, next_obs)
            truncated = ~terminated & (len(steps) + 1 == settings.horizon)
            row = Columns(extras, obs=obs, action=action, reward=reward, next_obs=next_obs, valid=going)
            discount = discount_of(terminated, policy.cfg.discount_factor)
            steps.append(Columns(row, terminated=terminated, truncated=truncated, discount=discount))
            going, obs = going & ~(terminated | truncated), obs.copy()
            obs[going] = next_obs[going]
        rows, stream = stream_rows(stack(steps), time_axis=0)
        return [select(rows, members[stream] == member) for member in self.ensemble.elites]

    def adapt(self) -> tuple[list[Params], list[list[Columns]]]:
        """The weights adapted to each task, and for each inner step the tasks' rounds that it was on."""
        params: Any = None
        rounds = []
        for _ in range(self._policy.cfg.learn.inner_steps):
            rounds.append(self.imagine(params))
            pairs = zip(rounds[-1], params or [None] * len(rounds[-1]), strict=True)
            params = [adapted(self._policy, rows, own) for rows, own in pairs]
        return params, rounds

    def state_dict(self) -> dict[str, Any]:
        learns_reward = self._rules.learns_reward
        return {"ensemble": self.ensemble.state_dict(), "starts": self.starts, "learns_reward": learns_reward}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["learns_reward"] != self._rules.learns_reward:
            raise ConfigError(
                "mb_mpo.reward cannot change to or from learned once a run has begun, since that shapes the models. "
                "Put it back, or start a new run."
            )
        self.ensemble.load_state_dict(state["ensemble"])
        self.starts = None if state["starts"] is None else np.array(state["starts"])


@stage(
    roles=[Role.LEARNER],
    requires=Mark.STORED,
    forbids={Mark.FOLDED: "It fits its models to single steps, so take {by} out."},
)
def dynamics_trainer(cfg: Mapping[str, Any], models: ModelTasks) -> Middleware:
    """Refit the models to replay, once past `policy.learn.warmup_steps`."""
    warmup = setting(cfg, "policy.learn.warmup_steps", 0)

    def refit(ctx: Context) -> None:
        for name, value in models.fit().items() if ctx.env_step > warmup else ():
            ctx.log(f"mb_mpo/{name}", value)

    return refit


def _needs_fitting(wiring: Wiring, arguments: Mapping[str, Any]) -> None:
    def check() -> None:
        declarations = filter(None, (declaration_of(slot.middleware) for slot in wiring.slots))
        fitted = [each.arguments["models"] for each in declarations if each.factory is dynamics_trainer]
        if arguments["models"] not in fitted:
            wiring.refuse("acts in models that nothing fits", "Put dynamics_trainer(cfg, models) after data_pusher.")

    wiring.at_end(check)


@stage(
    roles=[Role.LEARNER],
    writes=["train_data"],
    adds=[Mark.ADAPTED_TO, Mark.IMAGINED, Mark.POSTPROCESSED],
    wire=_needs_fitting,
)
def imagined_task_sampler(models: ModelTasks, policy: Policy) -> Middleware:
    """Put one meta-iteration's rounds in `ctx.train_data`, imagined and postprocessed. They are no `env_step`."""

    def sample(ctx: Context) -> None:
        if models.starts is None:
            return
        params, rounds = models.adapt()
        rounds.append(models.imagine(params))
        for name, tasks in (("return_before", rounds[0]), ("return", rounds[-1])):
            rows = concatenate(tasks)
            ctx.log(f"mb_mpo/{name}", rows.reward.sum() / np.count_nonzero(rows.terminated | rows.truncated))
        parts = [labelled(rows, task, step) for step, tasks in enumerate(rounds) for task, rows in enumerate(tasks)]
        ctx.train_data = policy.postprocess_trajectory(make_batch(concatenate(parts)))

    return sample


@stage(roles=[Role.LEARNER], writes=["collect_kwargs"], forbids=Mark.COLLECTED, wire=_needs_fitting)
def adapted_exploration(cfg: Mapping[str, Any], models: ModelTasks) -> Middleware:
    """Have the collector act with weights adapted to the models: to each in some environments, or to some at random.

    `ContextExchanger(fields=["collect_kwargs"])` takes them to collectors of their own.
    """
    envs = EngineSettings.of(cfg).env.num_envs

    def explore(ctx: Context) -> None:
        if models.starts is not None:
            params, _ = models.adapt()
            ctx.collect_kwargs = {"params": [params[index] for index in models.rng.permutation(len(params))[:envs]]}

    return explore
