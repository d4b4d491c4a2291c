"""Making a user's vector environment give what Treadle reads, and holding its members to the usual checks."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, VectorEnv, VectorWrapper

from engine.envs.atari import ends_at_lost_life
from engine.envs.carried import normalisers
from engine.envs.checks import CheckedEnv, CheckedObservations
from engine.envs.layers import layers_of
from engine.envs.restore import global_draws_undone
from engine.envs.shaping import shapers
from engine.notices import log


def with_dict_infos(env: Any) -> Any:
    if not any(isinstance(layer, gym.wrappers.vector.DictInfoToList) for layer in layers_of(env)):
        return env
    return with_dict_infos(env.env) if type(env) is gym.wrappers.vector.DictInfoToList else _DictInfos(env)


def check_distant_members(env: Any, evaluation: bool) -> None:
    """An AsyncVectorEnv's are out of reach, so one more is built here to stand for them."""
    if not isinstance(bare := layers_of(env)[0], AsyncVectorEnv):
        return
    with _built_from(bare) as member:
        CheckedObservations(CheckedEnv(member)).reset(seed=0)
        layers = layers_of(member)
        changing = [*shapers(member), *filter(ends_at_lost_life, layers[1:]), *(w for w, _ in normalisers(layers))]
    if evaluation and changing:
        log.warning(
            f"Evaluation cannot reach into an AsyncVectorEnv, so it measures returns under a fresh "
            f"{' and '.join(type(layer).__name__ for layer in changing)}, which are not the task's own score. "
            "Give a function that builds one environment, and set env.subprocess=true."
        )


@contextmanager
def _built_from(vector: AsyncVectorEnv) -> Iterator[gym.Env]:
    with global_draws_undone(), vector.env_fns[0]() as member:
        yield member


class _DictInfos(VectorWrapper):
    """Undoes DictInfoToList, outside the wrappers that want its lists."""

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        observations, infos = self.env.reset(seed=seed, options=options)
        return observations, self._merged(infos)

    def step(self, actions: Any) -> Any:
        *result, infos = self.env.step(actions)
        return *result, self._merged(infos)

    def _merged(self, infos: Any) -> dict[str, Any]:
        if isinstance(infos, dict):
            return infos
        merged: dict[str, Any] = {}
        for index, info in enumerate(infos):
            merged = VectorEnv._add_info(self, merged, info, index)
        return merged
