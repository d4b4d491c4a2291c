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

    def __init__(self, names: list[str]) -> None:
        self._names = names
        self._has_floats = True  # if not, observations need no check
        self._clock = 0
        self._began = [0] * len(names)  # when each episode did

    @property
    def episode_steps(self) -> list[int]:
        return [self._clock - began for began in self._began]

    @episode_steps.setter
    def episode_steps(self, steps: list[int]) -> None:
        self._began = [self._clock - count for count in steps]

    def on_reset(self, obs: Any) -> None:
        self._began = [self._clock] * len(self._names)
        self._has_floats = any(part.dtype.kind == "f" for _, part in leaves(obs))
        if not is_finite(obs):
            self._refuse_observation(obs, None)

    def on_step(self, step: Step, actions: Any) -> None:
        self._clock += 1
        if False in step.valid:
            self._began = [
                began if valid else self._clock for began, valid in zip(self._began, step.valid, strict=True)
            ]
        if self._has_floats and not is_finite(step.next_obs):
            self._refuse_observation(step.next_obs, actions)
        if not hypot(*step.reward) <= LARGEST_REWARD:  # written so that it holds for a NaN
            for index, reward in enumerate(step.reward):
                if not abs(reward) <= LARGEST_REWARD:
                    self._refuse(index, f"a reward of {reward}", actions)
        if step.ended:
            for index in step.ended:
                self._began[index] = self._clock
            if not is_finite(step.obs):
                self._refuse_observation(step.obs, None)

    def _refuse_observation(self, obs: Any, actions: Any) -> None:
        path, part = next((path, part) for path, part in leaves(obs) if not is_finite(part))
        index, *place = np.argwhere(~np.isfinite(part))[0].tolist()
        where = "observation" + "".join(f"[{key!r}]" for key in path) + (str(place) if place else "")
        self._refuse(index, f"{part[index, *place]} in {where}", actions)

    def _refuse(self, index: int, what: str, actions: Any) -> None:
        steps = self.episode_steps[index]
        fix = "Fix the environment, or replace such values in a wrapper (env.wrappers)."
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
