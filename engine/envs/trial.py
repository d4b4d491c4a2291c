"""Trying an evaluation's environments before training, so that a fault in them does not wait for its end."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import VectorEnv

from engine.devices import seeded_draws
from engine.envs.agents import AgentEnvs
from engine.envs.carried import normalisers
from engine.envs.checks import seed_globals
from engine.envs.layers import WRAPPERS, chains_of
from engine.envs.make import Envs
from engine.envs.masks import MASK, has_mask, mask_size
from engine.envs.restore import global_draws_undone
from engine.envs.spaces import SpaceReader, as_policy_actions, each_env_action, to_env_actions
from engine.envs.tasks import fresh_tasks
from engine.notices import log


def try_out(envs: Envs | AgentEnvs, tasks: int, prepare: Callable[[], None]) -> None:
    """Build, `prepare`, reset and step them, in the first of so many `tasks` if they need one.

    Their seeds and the global generators are left as they were.
    """
    state = envs.state_dict()
    with _own_draws(state["seed"]):
        if isinstance(envs, AgentEnvs):
            prepare()
            _step_games(envs)
        elif envs.in_subprocesses:  # one stands for all, which would otherwise sit idle until the first evaluation
            with closing(envs.others("Evaluation", count=1)) as one:
                _step(one, tasks)
        else:
            prepare()
            _step(envs, tasks)
    envs.load_state_dict(state)


@contextmanager
def _own_draws(seed: int) -> Iterator[None]:
    """Or environments that draw their layout as they are built would get the same ones as training's."""
    with global_draws_undone(), seeded_draws(seed, torch.device("cpu")):
        seed_globals(seed)
        yield


def _step(envs: Envs, tasks: int) -> None:
    if tasks:
        next(fresh_tasks(envs, tasks))
    actions = _allowed_actions(envs.observation_space, envs.action_space, envs.reset(), envs.num_envs)
    if actions is None:
        return
    envs.step(actions)
    if envs.tensor_backend is None and not has_mask(envs.observation_space):  # another reset may forbid these actions
        _name_drifting_wrappers(envs.example, envs.action_space, actions)


def _step_games(envs: AgentEnvs) -> None:
    envs.reset()
    for game in envs.games:
        chosen: Any = {name: _allowed_actions(*envs.spaces[name], turn.obs, 1) for name, turn in game.turns.items()}
        if all(actions is not None for actions in chosen.values()):
            game.step({name: actions[0] for name, actions in chosen.items()})


def _allowed_actions(observation_space: gym.Space, space: Any, obs: Any, count: int) -> np.ndarray | None:
    """As a policy would give them, though none is asked: that could change its state. None if a mask is unclear."""
    if not has_mask(observation_space):
        (own := deepcopy(space)).seed(0)
        return as_policy_actions(space, SpaceReader(space).one(own.sample())).repeat(count, axis=0)
    masks = obs[MASK].reshape(count, -1)
    if masks.shape[1] != mask_size(space):
        return None
    sizes = np.ravel(space.n if isinstance(space, gym.spaces.Discrete) else space.nvec)
    firsts = [part.argmax(axis=1) for part in np.split(masks, np.cumsum(sizes)[:-1], axis=1)]
    return np.stack(firsts, axis=1).reshape(count, *space.shape) + space.start


def _name_drifting_wrappers(env: Any, space: gym.Space, actions: np.ndarray) -> None:
    """Play one step twice from one seed. A wrapper that then differs, as what the policy sees does, has a memory."""
    chain = chains_of(env)[0]
    shared = [layer for layer, _ in normalisers(chain)]
    unknown = [
        layer
        for layer in chain
        if isinstance(layer, WRAPPERS)
        and layer not in shared
        and not type(layer).__module__.startswith(("gymnasium.", "engine."))
    ]
    if not unknown:
        return

    def play() -> tuple[Any, list[dict[str, Any]]]:
        action = to_env_actions(space, actions) if isinstance(env, VectorEnv) else each_env_action(space, actions)[0]
        with global_draws_undone():
            seen = [deepcopy(env.reset(seed=0)[0]), deepcopy(env.step(action)[0])]
        return seen, [_numbers_in(layer) for layer in unknown]

    (seen, numbers), (seen_again, numbers_again) = play(), play()
    if data_equivalence(seen, seen_again, exact=True):
        return
    for layer, before, after in zip(unknown, numbers, numbers_again, strict=True):
        if changed := [name for name in before if not np.array_equal(before[name], after.get(name, ()))]:
            log.warning(
                f"The wrapper {type(layer).__name__} seems to keep running statistics ({', '.join(changed)}). Treadle "
                "cannot give training's to evaluation, to a loaded agent or to a resumed run, where they start "
                "afresh. Use policy.normalize or Gymnasium's NormalizeObservation."
            )


def _numbers_in(holder: object, depth: int = 2) -> dict[str, np.ndarray]:
    numbers = {}
    for name, value in getattr(holder, "__dict__", {}).items():
        if isinstance(value, int | float | np.number | np.ndarray):
            numbers[name] = np.array(value)
        elif depth > 1 and not isinstance(value, gym.Env | VectorEnv | gym.Space):
            numbers |= {f"{name}.{inner}": each for inner, each in _numbers_in(value, depth - 1).items()}
    return numbers
