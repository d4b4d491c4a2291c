"""The classic control tasks, with the spaces, constants and time limits that Gymnasium gives them."""

import math

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor

from engine.envs.tensor.contract import TensorEnv

Outcome = tuple[Tensor, Tensor, Tensor]


def _within(*bounds: float) -> Box:
    high = np.array(bounds, np.float32)
    return Box(-high, high)


def _uniform(low: float, high: float, *shape: int) -> Tensor:
    return torch.empty(shape).uniform_(low, high)


def _wrapped(angle: Tensor) -> Tensor:
    return (angle + math.pi) % (2 * math.pi) - math.pi


class CartPole(TensorEnv):
    """Balance a pole by pushing its cart (Barto 1983). The state is x, its speed, the angle, its speed."""

    TRACK, LEAN = 2.4, math.radians(12)  # beyond either, the episode is over
    GRAVITY, MASS, POLE_MASS, HALF_LENGTH, FORCE, SECONDS = 9.8, 1.1, 0.1, 0.5, 10.0, 0.02
    observation_space, action_space = _within(2 * TRACK, np.inf, 2 * LEAN, np.inf), Discrete(2)
    max_episode_steps = 500

    def reset(self, n: int) -> Tensor:
        return _uniform(-0.05, 0.05, n, 4)

    def step(self, state: Tensor, action: Tensor) -> Outcome:
        _, speed, angle, turning = state.unbind(1)
        sin, cos, share = angle.sin(), angle.cos(), self.POLE_MASS / self.MASS
        push = (action - 0.5) * (2 * self.FORCE / self.MASS) + share * self.HALF_LENGTH * turning.square() * sin
        swing = (self.GRAVITY * sin - cos * push) / (self.HALF_LENGTH * (4 / 3 - share * cos.square()))
        slide = push - share * self.HALF_LENGTH * swing * cos
        state = state + self.SECONDS * torch.stack([speed, slide, turning, swing], 1)
        return state, torch.ones_like(speed), (state[:, 0].abs() > self.TRACK) | (state[:, 2].abs() > self.LEAN)


class Pendulum(TensorEnv):
    """Swing a rod of unit mass and length upright, with a weak motor. The state is its angle and its speed."""

    TOP_SPEED, SECONDS = 8.0, 0.05
    observation_space, action_space = _within(1, 1, TOP_SPEED), _within(2)
    max_episode_steps = 200

    def __init__(self, g: float = 10.0) -> None:
        self.gravity = g

    def reset(self, n: int) -> Tensor:
        return torch.stack([_uniform(-math.pi, math.pi, n), _uniform(-1, 1, n)], 1)

    def step(self, state: Tensor, action: Tensor) -> Outcome:
        (angle, speed), torque = state.unbind(1), action[:, 0]
        cost = _wrapped(angle).square() + 0.1 * speed.square() + 0.001 * torque.square()
        speed = speed + self.SECONDS * (1.5 * self.gravity * angle.sin() + 3 * torque)
        speed = speed.clamp(-self.TOP_SPEED, self.TOP_SPEED)
        angle = _wrapped(angle + self.SECONDS * speed)  # or turn after turn would use up its precision
        return torch.stack([angle, speed], 1), -cost, torch.zeros_like(cost, dtype=torch.bool)

    def observe(self, state: Tensor) -> Tensor:
        angle, speed = state.unbind(1)
        return torch.stack([angle.cos(), angle.sin(), speed], 1)


class Acrobot(TensorEnv):
    """Swing two links above a line, with a motor between them (Sutton 1996). The state is two angles, and their speeds.

    Each link has unit mass, length and moment of inertia, and its centre of mass in the middle.
    """

    GRAVITY, SECONDS, TOP_SPEEDS = 9.8, 0.2, (4 * math.pi, 9 * math.pi)
    observation_space, action_space = _within(1, 1, 1, 1, *TOP_SPEEDS), Discrete(3)
    max_episode_steps = 500

    def reset(self, n: int) -> Tensor:
        return _uniform(-0.1, 0.1, n, 4)

    def step(self, state: Tensor, action: Tensor) -> Outcome:
        torque, rates = action - 1.0, list[Tensor]()
        for share in (0, 0.5, 0.5, 1):  # the fourth-order Runge-Kutta method
            rates.append(self._rates(state + share * self.SECONDS * rates[-1] if rates else state, torque))
        state = state + self.SECONDS / 6 * (rates[0] + 2 * (rates[1] + rates[2]) + rates[3])
        upper, lower = _wrapped(state[:, :2]).unbind(1)
        speeds = [speed.clamp(-top, top) for speed, top in zip(state[:, 2:].unbind(1), self.TOP_SPEEDS, strict=True)]
        high_enough = upper.cos() + (upper + lower).cos() < -1
        return torch.stack([upper, lower, *speeds], 1), high_enough.float() - 1, high_enough

    def observe(self, state: Tensor) -> Tensor:
        upper, lower, *speeds = state.unbind(1)
        return torch.stack([upper.cos(), upper.sin(), lower.cos(), lower.sin(), *speeds], 1)

    def _rates(self, state: Tensor, torque: Tensor) -> Tensor:
        upper, lower, upper_speed, lower_speed = state.unbind(1)
        bend, coupling = lower.cos(), 0.5 * lower.sin()
        inertia, shared = 3.5 + bend, 1.25 + 0.5 * bend
        on_lower = 0.5 * self.GRAVITY * (upper + lower).sin()
        on_upper = 1.5 * self.GRAVITY * upper.sin() + on_lower
        on_upper = on_upper - coupling * lower_speed * (lower_speed + 2 * upper_speed)
        net = torque + shared / inertia * on_upper - coupling * upper_speed.square() - on_lower
        lower_gain = net / (1.25 - shared.square() / inertia)
        return torch.stack([upper_speed, lower_speed, -(shared * lower_gain + on_upper) / inertia, lower_gain], 1)


class MountainCar(TensorEnv):
    """Rock a weak car out of a valley (Moore 1990). The state is its position and its speed."""

    LEFT, RIGHT, TOP_SPEED, GOAL = -1.2, 0.6, 0.07, 0.5
    observation_space = Box(np.array([LEFT, -TOP_SPEED], np.float32), np.array([RIGHT, TOP_SPEED], np.float32))
    action_space: Discrete | Box = Discrete(3)
    max_episode_steps = 200

    def __init__(self, goal_velocity: float = 0.0) -> None:
        self.goal_velocity = goal_velocity

    def reset(self, n: int) -> Tensor:
        return torch.stack([_uniform(-0.6, -0.4, n), torch.zeros(n)], 1)

    def step(self, state: Tensor, action: Tensor) -> Outcome:
        state, arrived = self._driven(state, 0.001 * (action - 1))
        return state, torch.full_like(state[:, 0], -1), arrived

    def _driven(self, state: Tensor, push: Tensor) -> tuple[Tensor, Tensor]:
        position, speed = state.unbind(1)
        speed = (speed + push - 0.0025 * (3 * position).cos()).clamp(-self.TOP_SPEED, self.TOP_SPEED)
        position = (position + speed).clamp(self.LEFT, self.RIGHT)
        speed = speed.masked_fill((position <= self.LEFT) & (speed < 0), 0)  # it has hit the wall
        return torch.stack([position, speed], 1), (position >= self.GOAL) & (speed >= self.goal_velocity)


class MountainCarContinuous(MountainCar):
    """The same with a throttle, which costs its square. Arriving pays 100."""

    GOAL = 0.45
    action_space = _within(1)
    max_episode_steps = 999

    def step(self, state: Tensor, action: Tensor) -> Outcome:
        state, arrived = self._driven(state, 0.0015 * action[:, 0])
        return state, 100 * arrived - 0.1 * action[:, 0].square(), arrived
