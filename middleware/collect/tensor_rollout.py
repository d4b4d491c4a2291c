"""Whole fragments from environments that work in tensors, with no crossing to the host between their steps."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.compiler.compilers import cuda_graph
from engine.data.batch import to_tensors
from engine.data.columns import Columns, leaves, map_columns, select
from engine.data.jit import kernel
from engine.data.transfers import opened, to_device, to_host
from engine.envs.frames import stacked_tensor_step
from engine.envs.make import Envs
from engine.envs.tensor.backend import TensorBackend
from engine.envs.tensor.copies import TensorCopies
from engine.envs.tensor.spaces import where_rows
from engine.envs.vector import Step
from engine.errors import ConfigError
from engine.notices import Notices, log
from middleware.collect.native_steps import NativeSteps
from middleware.collect.rollout import Collected, Rollout, Transition
from policies.core.built import BuiltPolicy
from policies.execution.actor import Actor
from policies.execution.compile_plan import in_one_line

_MOST_STEPS = 32  # in one graph: a longer one would save nothing more, and take longer to capture
_FOR_HOST = ("reward", "terminated", "truncated", "valid", "success", "sound")


class TensorRollout(Rollout):
    """It can step one step at a time like any other, and saves the same state."""

    _policy: BuiltPolicy

    def __init__(self, policy: Any, envs: Envs, gamma: float = 1.0) -> None:
        super().__init__(policy, envs, gamma)
        self._graphs: dict[int, Callable[[Columns], Any]] = {}  # by their steps
        self._native: dict[int, NativeSteps] = {}  # likewise
        self._calls, self._may_capture = 0, True
        self._left_host = False  # the last `collect` may have left tensors, and went past the host's checks
        self._notices = Notices()

    def collect(self, steps: int, exploration: Mapping[str, Any]) -> Collected:
        """On a device, the columns are tensors there."""
        if not (self._acts_as_built(exploration) and self._shares_device()):
            self._come_to_host()
            return super().collect(steps, exploration)
        backend = self._backend
        if not self._left_host:
            backend.state, self._left_host = opened(backend.state), True
        carried = Columns(env=backend.state, obs=self._envs.obs, memory=self._memory)
        with self._policy.acting() as actor:
            given = Columns(carried=carried, exploration=actor.exploration_arrays(exploration))
            given["each"] = actor.host_draws(steps, self._envs.num_envs)
            made = self._in_native_code(actor, steps, given) or self._in_torch(actor, steps, given)
        carried, fragment = made["carried"], made["row"]
        backend.state, self._envs.obs, self._memory = carried["env"], carried["obs"], carried.get("memory", {})
        seen = to_host(Columns({name: fragment[name] for name in _FOR_HOST if name in fragment}))
        if 0 in seen["sound"].tobytes():
            self._envs.check_from(self.lengths.tolist())
            self._refuse(actor, to_host(fragment), to_host(carried["obs"]))
        for name in ("success", "sound"):
            fragment.pop(name, None)
        return Collected(fragment, seen["valid"].tobytes().count(1), self._episode_figures(seen))

    def step(self, explore: bool, exploration: Mapping[str, Any]) -> Transition:
        self._come_to_host()
        return super().step(explore, exploration)

    def state_dict(self) -> dict[str, Any]:
        self._come_to_host()
        return super().state_dict()

    def _come_to_host(self) -> None:
        if self._left_host:
            self._memory, self._left_host = to_host(self._memory), False
            self._obs = self._envs.obs = to_host(self._envs.obs)
            self._envs.check_from(self.lengths.tolist())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._left_host = False
        super().load_state_dict(state)

    def _shares_device(self) -> bool:
        """Whether the environments give tensors where the policy is. Only a reset shows that."""
        if self._obs is None:
            self.begin()
        if (backend := self._envs.tensor_backend) is None or backend.device == self._policy.device:
            return backend is not None
        self._notices.warn(
            f"{backend.name} is on {backend.device} and the policy on {self._policy.device}, so every step crosses "
            f"between them. Set run.device={backend.device}, and run.collectors=0."
        )
        return False

    @cached_property
    def _backend(self) -> TensorBackend:
        assert self._envs.tensor_backend is not None
        return self._envs.tensor_backend

    @cached_property
    def _first_memory(self) -> Columns:
        return to_device(self._initial_memory, self._backend.device)

    def _in_native_code(self, actor: Actor, steps: int, given: Columns) -> Columns | None:
        backend = self._backend
        if not (isinstance(backend, TensorCopies) and backend.device.type == "cpu"):
            return None
        if steps not in self._native:
            self._native[steps] = NativeSteps(partial(self._turn, actor), steps, backend, self._policy.compile_plan)
        if (made := self._native[steps](given)) is not None:
            self._coordinator.stepped(steps * backend.num_envs)
        return made

    def _in_torch(self, actor: Actor, steps: int, given: Columns) -> Columns:
        carried, parts = to_device(given["carried"], self._backend.device), []
        with self._backend.stepping():
            for start in range(0, steps, _MOST_STEPS):
                count = min(steps - start, _MOST_STEPS)
                each = select(given["each"], slice(start, start + count))
                made = self._run(actor, count, Columns(given, carried=carried, each=each))
                carried = made["carried"]
                parts.append(made["row"])
                self._coordinator.stepped(count * self._envs.num_envs)
        fragment = parts[0] if len(parts) == 1 else map_columns(lambda *columns: torch.cat(columns), *parts)
        return opened(Columns(carried=carried, row=fragment))

    def _run(self, actor: Actor, steps: int, given: Columns) -> Columns:
        function, compile_plan = partial(self._steps, actor, steps), self._policy.compile_plan
        if not (
            self._may_capture and self._backend.is_pure and compile_plan.compiles_acting and compile_plan.uses_graphs
        ):
            return function(to_device(given, compile_plan.device))
        if self._calls != self._backend.calls:
            self._graphs, self._calls = {}, self._backend.calls
        if steps not in self._graphs:
            with self._capturing():
                self._graphs[steps] = cuda_graph(function, given, compile_plan.device, self._capturing)
            return self._run(actor, steps, given)
        return map_columns(Tensor.clone, self._graphs[steps](given))

    @torch.no_grad()
    def _turn(self, actor: Actor, given: Columns) -> Columns:
        made = self._steps(actor, 1, Columns(given, each=select(given["each"], None)))
        return Columns(made, row=select(made["row"], 0))

    @torch.no_grad()
    def _steps(self, actor: Actor, steps: int, given: Columns) -> Columns:
        """The one definition of a rollout in tensors."""
        carried, rows = given["carried"], []
        for time in range(steps):
            draws = Columns(select(given["each"], time), exploration=given["exploration"])
            carried, row = self._step(actor, carried, draws)
            rows.append(row)
        rows = _with_same_columns(rows)
        fragment = map_columns(lambda *column: torch.stack(column), *rows)
        gamma = fragment.get("gamma", self._gamma)
        fragment["discount"] = (~fragment["terminated"] * gamma).float()
        fragment.setdefault("valid", torch.ones_like(fragment["terminated"]))
        fragment["sound"] = self._soundness(actor, fragment, carried["obs"])[None]
        return Columns(carried=carried, row=fragment)

    def _step(self, actor: Actor, carried: Columns, draws: Columns) -> tuple[Columns, Columns]:
        obs, memory = carried["obs"], carried["memory"]
        extras = to_tensors(actor.sample(Columns(obs=obs, **memory, **actor.with_device_draws(draws, obs))))
        action, state = extras.pop("action"), extras.pop("state", None)
        env, outcome = self._backend.advance(carried["env"], action)
        if memory or self._envs.frames > 1:
            starting = outcome["terminated"] | outcome["truncated"]
            starting = starting | ~outcome["valid"] if "valid" in outcome else starting
            if self._envs.frames > 1:
                outcome = stacked_tensor_step(outcome, obs, partial(where_rows, starting), self._envs.frame_padding)
            if memory:
                extras["state_in"] = memory["state"]
                later = Columns(state=state, prev_action=action, prev_reward=outcome["reward"])
                memory = map_columns(partial(where_rows, starting), self._first_memory, later)
        row = Columns({**outcome, "obs": obs, "action": action, **extras})
        return Columns(env=env, obs=outcome["obs"], memory=memory), row

    def _soundness(self, actor: Actor, fragment: Columns, latest: Any) -> Tensor:
        """False somewhere if the host's checks would refuse an observation or a reward."""
        seen = [part for each in (fragment["next_obs"], latest, fragment["reward"]) for _, part in leaves(each)]
        seen += [part for _, part in leaves(fragment["obs"]) if len(part) > 1]  # the first has been checked
        sound = [part.isfinite().all() for part in seen if part.is_floating_point()]
        sound += self._envs.check_categories.on_device(fragment["obs"])
        if actor.check_mask is not None:
            sound += actor.check_mask.on_device(fragment["obs"])
        return torch.stack(sound)

    def _refuse(self, actor: Actor, fragment: Columns, latest: Any) -> None:
        """Take the steps through the host's checks, which name the fault."""
        for time in range(len(fragment.reward)):
            row = select({name: column for name, column in fragment.items() if name != "sound"}, time)
            if actor.check_mask is not None:
                actor.check_mask(row.obs)
            obs = latest if time + 1 == len(fragment.reward) else select(fragment.obs, time + 1)
            ended = dict.fromkeys(np.flatnonzero(row.terminated | row.truncated).tolist())
            step = Step(row.next_obs, row.reward, row.terminated, row.truncated, row.valid, obs, ended)
            self._envs.check(step, row.action)

    def _episode_figures(self, seen: Columns) -> dict[str, list[float]]:
        ended = seen["terminated"] | seen["truncated"]
        totals = np.empty((2, ended.tobytes().count(1)))
        _total_episodes(seen["reward"], seen["valid"], ended, self.returns, self.lengths, totals)
        if not totals.size:
            return {}
        self._backend.episodes_ended()
        figures = dict(zip(("return", "length"), totals.tolist(), strict=True))
        return {**figures, "success": seen.success[ended].astype(float).tolist()} if "success" in seen else figures

    @contextmanager
    def _capturing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            reason = f"the rollout of {self._backend.name} cannot be a CUDA graph: {in_one_line(error)}"
            if self._policy.compile_plan.required:
                raise ConfigError(f"run.compile=true, but {reason}. With run.compile=auto it runs eagerly.") from None
            self._may_capture = False
            log.warning(f"Collecting eagerly, which is slower, since {reason}.")


def _with_same_columns(rows: list[Columns]) -> list[Columns]:
    """A simulator may report success only in the steps that end an episode."""
    if not any("success" in row for row in rows):
        return rows
    return [row if "success" in row else Columns(row, success=torch.zeros_like(row["terminated"])) for row in rows]


@kernel
def _total_episodes(
    reward: np.ndarray,
    valid: np.ndarray,
    ended: np.ndarray,
    returns: np.ndarray,
    lengths: np.ndarray,
    totals: np.ndarray,
) -> None:
    """Put the return and length of each episode that ends in `totals`. Those under way are brought up to date."""
    count = 0
    for time in range(reward.shape[0]):
        for env in range(reward.shape[1]):
            returns[env] += reward[time, env]
            lengths[env] += valid[time, env]
            if ended[time, env]:
                totals[0, count], totals[1, count] = returns[env], lengths[env]
                returns[env], lengths[env], count = 0, 0, count + 1
