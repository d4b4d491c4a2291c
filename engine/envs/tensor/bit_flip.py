"""The tensor version of `treadle.envs:BitFlip`."""

from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor

from engine.envs.tensor.contract import TensorEnv

State = dict[str, Tensor]


class BitFlip(TensorEnv):
    def __init__(self, bits: int = 15) -> None:
        self.bits = self.max_episode_steps = bits
        parts = ("observation", "achieved_goal", "desired_goal")
        self.observation_space = spaces.Dict({name: spaces.MultiBinary(bits) for name in parts})
        self.action_space = spaces.Discrete(bits)

    def reset(self, n: int) -> State:
        bits, goal = torch.rand(2, n, self.bits) < 0.5
        # Gymnasium's draws again if the two match. A graph cannot loop, so here one bit is flipped.
        flipped = self._flipped(bits, torch.randint(self.bits, (n,)))
        return {"bits": torch.where(self.compute_terminated(bits, goal, {})[:, None], flipped, bits), "goal": goal}

    def step(self, state: State, action: Tensor) -> tuple[State, Tensor, Tensor]:
        state = {"bits": self._flipped(state["bits"], action), "goal": state["goal"]}
        return state, self.compute_reward(state["bits"], state["goal"], {}), self.is_success(state)

    def observe(self, state: State) -> State:
        return {"observation": state["bits"], "achieved_goal": state["bits"], "desired_goal": state["goal"]}

    def is_success(self, state: State) -> Tensor:
        return self.compute_terminated(state["bits"], state["goal"], {})

    def compute_terminated(self, achieved_goal: Tensor, desired_goal: Tensor, info: Any) -> Tensor:
        return (achieved_goal == desired_goal).all(-1)

    def compute_reward(self, achieved_goal: Tensor, desired_goal: Tensor, info: Any) -> Tensor:
        return self.compute_terminated(achieved_goal, desired_goal, info).float() - 1

    def _flipped(self, bits: Tensor, which: Tensor) -> Tensor:
        return bits ^ (torch.arange(self.bits, device=bits.device) == which[:, None])
