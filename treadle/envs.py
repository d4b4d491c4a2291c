"""Small environments that show what an algorithm adds. Name one as `env.id=treadle.envs:BitFlip`."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from engine.errors import ConfigError
from treadle.drawings import EMPTY, FILLED, GOAL, Drawn, cells, dots

__all__ = ["BitFlip", "LinearBandit", "Lock", "Navigation", "Quartile", "pendulum_reward", "with_agent_id"]


class BitFlip(Drawn):
    """Flip one bit a step until the state matches the goal (Andrychowicz 2017).

    A match pays 0 and terminates, and any other step pays -1. The time limit is `bits` steps.
    """

    def __init__(self, bits: int = 15, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        self.bits = bits
        parts = ("observation", "achieved_goal", "desired_goal")
        self.observation_space = spaces.Dict({name: spaces.MultiBinary(bits) for name in parts})
        self.action_space = spaces.Discrete(bits)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._steps = 0
        while True:
            self._state, self._goal = self.np_random.integers(2, size=(2, self.bits), dtype=np.int8)
            if not self.compute_terminated(self._state, self._goal, {}):
                return self._observation(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._state[action] ^= 1
        self._steps += 1
        solved = bool(self.compute_terminated(self._state, self._goal, {}))
        out_of_time = not solved and self._steps >= self.bits
        return self._observation(), solved - 1.0, solved, out_of_time, {"is_success": solved}

    def draw(self) -> np.ndarray:
        """The goal, above the state."""
        return cells([GOAL if bit else EMPTY for bit in self._goal], [FILLED if bit else EMPTY for bit in self._state])

    def compute_terminated(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> Any:
        return (achieved_goal == desired_goal).all(axis=-1)

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> Any:
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0

    def _observation(self) -> dict[str, np.ndarray]:
        state = self._state
        return {"observation": state.copy(), "achieved_goal": state.copy(), "desired_goal": self._goal.copy()}


class Lock(Drawn):
    """Press the right one of two buttons `length` times in a row, to be paid 1 at the end.

    The observation is the position, one-hot, and all zeros after a mistake. Every episode has `length` steps, so a
    constant bonus changes nothing. `code_seed` picks the right buttons.
    """

    def __init__(self, length: int = 20, code_seed: int = 0, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        self.code = np.random.default_rng(code_seed).integers(2, size=length).tolist()
        self.observation_space = spaces.Box(0, 1, (length,), np.float32)
        self.action_space = spaces.Discrete(2)
        self._positions = np.eye(length + 1, length, dtype=np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._steps, self._flawless = 0, True
        return self._observation(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._flawless = self._flawless and bool(action == self.code[self._steps])
        self._steps += 1
        ended = self._steps == len(self.code)
        opened = ended and self._flawless
        return self._observation(), float(opened), ended, False, {"is_success": opened}

    def draw(self) -> np.ndarray:
        """The right presses so far, which a mistake wipes out."""
        return cells([GOAL if self._flawless and at < self._steps else EMPTY for at in range(len(self.code))])

    def _observation(self) -> np.ndarray:
        return self._positions[self._steps if self._flawless else -1].copy()


class LinearBandit(Drawn):
    """Each episode is one choice, which pays a linear function of fresh Gaussian features, plus `noise`.

    The observation is a context, and each arm has weights of its own. With `items` it is a row of features for each
    arm, and they share the weights. `info["regret"]` is how much more the best arm pays on average.
    """

    def __init__(
        self,
        arms: int = 10,
        features: int = 5,
        items: bool = False,
        noise: float = 0.1,
        weights_seed: int = 0,
        render_mode: str | None = None,
    ) -> None:
        super().__init__(render_mode)
        weights = np.random.default_rng(weights_seed).standard_normal((1 if items else arms, features))
        self.weights = weights / np.linalg.norm(weights, axis=1, keepdims=True)
        self._items, self._noise = items, noise
        self._box = spaces.Box(-np.inf, np.inf, (arms, features) if items else (features,), np.float32)
        self.observation_space = spaces.Dict(item=self._box) if items else self._box
        self.action_space = spaces.Discrete(arms)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._features = self.np_random.standard_normal(self._box.shape, np.float32)
        return self._observation(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        means = (self.weights * self._features).sum(axis=1)
        reward = float(means[action] + self._noise * self.np_random.standard_normal())
        return self._observation(), reward, True, False, {"regret": float(means.max() - means[action])}

    def draw(self) -> np.ndarray:
        """The features, by their sign."""
        return cells(*([GOAL if value > 0 else FILLED for value in row] for row in np.atleast_2d(self._features)))

    def _observation(self) -> Any:
        return {"item": self._features} if self._items else self._features


class Quartile(Drawn):
    """One hybrid action: name the quartile of the observation s, which is uniform in [-1, 1], and give x = -s.

    The right quartile pays 1 - |x + s|, and any other nothing. The last observation is x.
    """

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        self.observation_space = spaces.Box(-1, 1, (1,), np.float32)
        self.action_space = spaces.Tuple([spaces.Discrete(4), spaces.Box(-1, 1, (1,), np.float32)])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._state = self.np_random.uniform(-1, 1)
        return np.array([self._state], np.float32), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        quartile, x = action
        named = bool(quartile == int(2 * (self._state + 1)))
        return np.array(x, np.float32), named * (1 - abs(float(x[0]) + self._state)), True, False, {}

    def draw(self) -> np.ndarray:
        return dots(1, ((self._state, 0), FILLED))


class Navigation(Drawn):
    """Walk from the origin to a goal that only the reward gives away: minus the distance to it (Finn 2017).

    Each task is a goal, uniform in [-1, 1]². A step moves by a tenth of the action, and the time limit is `steps`.
    """

    def __init__(self, steps: int = 20, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)
        self.action_space = spaces.Box(-1, 1, (2,), np.float32)
        self.goal, self._limit = np.array([0.5, 0.5]), steps

    def sample_tasks(self, count: int) -> list[np.ndarray]:
        return list(self.np_random.uniform(-1, 1, (count, 2)))

    def set_task(self, task: Any) -> None:
        self.goal = np.array(task, float)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._steps, self._position = 0, np.zeros(2, np.float32)
        return self._position, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._steps, self._position = self._steps + 1, self._position + np.float32(0.1) * action
        return self._position, -math.dist(self._position, self.goal), False, self._steps >= self._limit, {}

    def draw(self) -> np.ndarray:
        return dots(1.5, (self.goal, GOAL), (self._position, FILLED))


def with_agent_id(env: Any) -> Any:
    """For `env.wrappers`: a parallel PettingZoo environment whose agents also observe which of them they are."""
    from treadle.games.agent_id import AgentID  # PettingZoo is an extra

    return AgentID(env)


def pendulum_reward(obs: np.ndarray, action: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
    """What Gymnasium's Pendulum pays for each row."""
    if (obs.shape[1:], action.shape[1:]) != ((3,), (1,)):
        raise ConfigError("mb_mpo.reward is Pendulum's. Set it to this environment's module:function, or to learned.")
    angle = np.arctan2(obs[:, 1], obs[:, 0])
    return -(angle**2 + 0.1 * obs[:, 2] ** 2 + 0.001 * action[:, 0] ** 2)
