"""What HER asks of a goal environment: the reward, and the termination, under another goal."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces

from engine.data.columns import Columns
from engine.data.returns import discount_of
from engine.data.transfers import to_device, to_host
from engine.envs.kept_info import INFO, unpacked_info
from engine.envs.make import Envs
from engine.errors import ConfigError
from engine.notices import Notices, log
from engine.replay.windows import until_episode_end
from middleware.sample.goal_functions import GoalFunction, Infos, Values
from middleware.sample.settings import HerSettings

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"


class Goals(NamedTuple):
    """For each step: the goal that it reached, the one that it had, and the one that it is given."""

    achieved: Values
    original: Values
    new: Values


class GoalJudge:
    """Calls the environment's `compute_reward` and `compute_terminated`. If they read `info`, `envs` will keep it."""

    def __init__(self, envs: Envs, settings: HerSettings) -> None:
        space = envs.own_observation_space
        if not (isinstance(space, spaces.Dict) and {ACHIEVED, DESIRED} <= space.keys()):
            raise ConfigError(
                f"HER needs a Dict observation with '{ACHIEVED}' and '{DESIRED}', but this one is {space}. "
                "Use a goal environment, or set her=null."
            )
        if isinstance(space[DESIRED], spaces.Dict | spaces.Tuple):
            raise ConfigError(f"HER needs each goal to be one array, but '{DESIRED}' is {space[DESIRED]}. Flatten it.")
        self.device: torch.device | None = getattr(envs, "device", None)

        def tried(name: str, function: Callable[..., Any] | None) -> GoalFunction | None:
            return None if function is None else GoalFunction(name, function, space[DESIRED], self.device)

        if (reward := tried("compute_reward", envs.attribute("compute_reward"))) is None:
            raise ConfigError(f"HER needs the environment to have compute_reward({ACHIEVED}, {DESIRED}, info). Add it.")
        self._reward, self._terminal_reward = reward, settings.terminal_reward
        self._terminated = self._success = None
        if self._terminal_reward is None:
            self._terminated = tried("compute_terminated", envs.attribute("compute_terminated"))
            self._success = _success_test(envs, space[DESIRED], self.device) if self._terminated is None else None
        self.success_ends_episodes = False  # until an episode shows that it does
        self._checks_left, self._notices = 100, Notices()
        read = [each.info_keys for each in (reward, self._terminated) if each and each.info_keys is not None]
        self._keeps_info, self._has_tried_infos = bool(read and settings.info_bytes), False
        if self._keeps_info:
            envs.keep_info(settings.info_bytes, set().union(*read), "her.info_bytes")
        elif not reward.takes_batches:
            log.warning("HER is slower here: compute_reward does not give one value per row of a batch.")

    def rewrite(self, batch: Columns, count: int, goals: Goals, gamma: float) -> None:
        """Give the first `count` rows or windows the rewards and endings of their new goals, in place."""
        paid, was_terminated = batch["reward"][:count], batch["terminated"][:count]
        info = batch[INFO][:count] if INFO in batch else None
        reward, terminated = self.judge(goals, paid.ravel(), was_terminated.ravel(), info)
        batch["reward"][:count], terminated = reward.reshape(paid.shape), terminated.reshape(paid.shape)
        batch["truncated"][:count] |= was_terminated & ~terminated  # the episode still stopped there
        batch["terminated"][:count] = terminated
        batch["discount"][:count] = discount_of(terminated, gamma)
        if paid.ndim == 2:
            batch["valid"][:count] = until_episode_end(batch["valid"][:count], terminated)

    def judge(
        self, goals: Goals, paid: np.ndarray, was: np.ndarray, packed: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Reward and termination under the new goal. An ending that the original does not explain, a fall, stays."""
        ended, infos = was.any(), self._infos(packed)
        achieved, original, new = goals if self.device is None else to_device(goals._asdict(), self.device).values()
        if infos and not self._has_tried_infos:
            self._try_infos(np.asarray(achieved), np.asarray(original), infos)
        if ended and self._terminated is None and self._terminal_reward is None:
            self._learn_of_endings(achieved, original, was)
        reward = self._reward(achieved, new, infos)
        found: Any = {"reward": reward, "reached": self._ends(achieved, new, infos, reward)}
        if self._checks_left:
            found["due"] = self._reward(achieved, original, infos)
        if ended:
            found["explained"] = self._ends(achieved, original, infos, found.get("due"))
        found = found if self.device is None else to_host(found)
        if self._checks_left:
            self._check_rewards(found["due"], paid)
        return found["reward"], found["reached"] | (was & ~found["explained"]) if ended else found["reached"]

    def _infos(self, packed: np.ndarray | None) -> Infos:
        if packed is not None:
            return [unpacked_info(row) for row in packed.reshape(-1, packed.shape[-1])]
        if self._keeps_info:
            self._notices.warn("The environment's goal functions read `info`, but this replay has none to give them.")
        return None

    def _try_infos(self, achieved: np.ndarray, original: np.ndarray, infos: Sequence[Mapping[str, Any]]) -> None:
        self._has_tried_infos = True
        if self._terminated is not None and self._terminated.info_keys is not None:
            self._terminated.sees_goals(achieved, original, infos)  # an ending need not depend on the goal
        if (keys := self._reward.info_keys) is not None and not self._reward.sees_goals(achieved, original, infos):
            raise ConfigError(
                "The environment's compute_reward gives one reward whatever the goal, so HER could relabel nothing. "
                f"It reads {sorted(map(str, keys))} from `info`, which speaks of the original goal. Use its arguments."
            )

    def _learn_of_endings(self, achieved: Values, original: Values, was: np.ndarray) -> None:
        if self._success is None:
            raise ConfigError(
                "An episode terminated, and HER cannot tell whether reaching the goal ended it. Give the environment "
                f"compute_terminated({ACHIEVED}, {DESIRED}, info), or set her.terminal_reward to the reward of success."
            )
        if not self.success_ends_episodes:
            succeeded = to_host(self._success(achieved, original, None)).astype(bool)
            self.success_ends_episodes = bool(succeeded.any() and was[succeeded].all())

    def _ends(self, achieved: Values, goal: Values, infos: Infos, reward: Values | None) -> Values:
        if self._terminal_reward is not None:
            return (self._reward(achieved, goal, infos) if reward is None else reward) >= self._terminal_reward
        if (terminated := self._success if self.success_ends_episodes else self._terminated) is None:
            return np.zeros(len(goal), bool)
        ends = terminated(achieved, goal, infos)
        return ends.astype(bool, copy=False) if isinstance(ends, np.ndarray) else ends.bool()

    def _check_rewards(self, due: np.ndarray, paid: np.ndarray) -> None:
        """Warn if early batches show that `compute_reward` is not what the environment paid."""
        self._checks_left -= 1
        if not np.allclose(due, paid, rtol=1e-4, atol=1e-5):
            self._checks_left = 0
            log.warning(
                "The environment's rewards differ from its compute_reward, so HER is mixing two kinds of reward. "
                "Make the change in compute_reward or in a reward model, and not in a wrapper or in `step`."
            )


def _success_test(envs: Envs, space: spaces.Space, device: torch.device | None) -> GoalFunction | None:
    """highway-env and panda-gym end an episode on success, and have these in place of `compute_terminated`."""
    test = envs.attribute("_is_success") or getattr(envs.attribute("task"), "is_success", None)
    if test is None:
        return None
    try:
        return GoalFunction("is_success", lambda achieved, goal, info: test(achieved, goal), space, device)
    except ConfigError:  # something else of that name
        return None
