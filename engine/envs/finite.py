"""Stopping at the first NaN or infinity that an environment gives, before anything acts on it."""

from math import hypot
from typing import Any

import numpy as np

from engine.data.columns import leaves, select
from engine.envs.vector import Step
from engine.errors import NonFiniteError
from engine.runner.task import task

LARGEST_REWARD = float(np.finfo(np.float32).max)  # rewards are stored in single precision


class FiniteCheck:
    """Checks a group's observations and rewards. `names` are its environments', for the message."""

    def __init__(self, names: list[str], takes_wrappers: bool = True) -> None:
        self._names = names
        self._or_wrap = ", or replace such values in a wrapper (env.wrappers)" if takes_wrappers else ""
        self._has_floats = True  # if not, observations need no check
        self._clock = 0
        self._began = np.zeros(len(names), np.int64)  # when each episode did

    @property
    def episode_steps(self) -> list[int]:
        return (self._clock - self._began).tolist()

    @episode_steps.setter
    def episode_steps(self, steps: list[int]) -> None:
        self._began = self._clock - np.array(steps, np.int64)

    def on_reset(self, obs: Any) -> None:
        self._began[:] = self._clock
        self._has_floats = any(part.dtype.kind == "f" for _, part in leaves(obs))
        if not is_finite(obs):
            self._refuse_observation(obs, None)

    def on_step(self, step: Step, actions: Any) -> None:
        self._clock += 1
        if 0 in step.valid.tobytes():
            self._began[~step.valid] = self._clock
        if self._has_floats and not is_finite(step.next_obs):
            self._refuse_observation(step.next_obs, actions)
        if not hypot(*(rewards := step.reward.tolist())) <= LARGEST_REWARD:  # written so that it holds for a NaN
            for index, reward in enumerate(rewards):
                if not abs(reward) <= LARGEST_REWARD:
                    self._refuse(index, f"a reward of {reward}", actions)
        if step.ended:
            self._began[step.terminated | step.truncated] = self._clock
            if not is_finite(step.obs):
                self._refuse_observation(step.obs, None)

    def _refuse_observation(self, obs: Any, actions: Any) -> None:
        path, part = next((path, part) for path, part in leaves(obs) if not is_finite(part))
        index, *place = np.argwhere(~np.isfinite(part))[0].tolist()
        where = "observation" + "".join(f"[{key!r}]" for key in path) + (str(place) if place else "")
        self._refuse(index, f"{part[index, *place]} in {where}", actions)

    def _refuse(self, index: int, what: str, actions: Any) -> None:
        steps = self.episode_steps[index]
        fix = f"Fix the environment{self._or_wrap}."
        if steps and not is_finite(select(actions, [index])):
            fix = "The policy's action was not finite either, so look there first: lower its learning rate."
        raise NonFiniteError(
            f"{self._names[index]} gave {what} {f'at step {steps} of its episode' if steps else 'on reset'}, "
            f"in the iteration after env_step {task.ctx.env_step:,}. {fix}"
        )


def is_finite(values: Any) -> bool:
    if isinstance(values, dict):
        return all(map(is_finite, values.values()))
    # On a few numbers, a search of the bytes takes a third of the time of all().
    return values.dtype.kind != "f" or 0 not in np.isfinite(values).tobytes()
