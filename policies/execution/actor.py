"""Choosing actions, with the policy's acting hooks written once and run eagerly or compiled."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from engine.compiler.compilers import cuda_graph, native_program
from engine.data.batch import to_arrays
from engine.data.columns import Columns, form_of, row_count, stack
from engine.data.reserved import refuse_reserved
from engine.data.transfers import to_host
from engine.envs.masks import MASK, has_mask
from engine.errors import ConfigError, TreadleError, did_you_mean
from policies.networks.distributions import TENSOR_NOISE, ActionDistribution
from policies.networks.functional import with_weights
from policies.networks.masks import MaskCheck
from policies.networks.noisy import draw_factors

if TYPE_CHECKING:
    from policies.core.built import BuiltPolicy

_MOST_FORMS = 8


class Actor:
    def __init__(self, policy: BuiltPolicy) -> None:
        self._policy = policy
        self._exploration = policy.exploration(0).keys()
        self._explored: tuple[dict[str, float], dict[str, np.ndarray]] = {}, {}  # the latest, as given and as arrays
        self._noise_size = getattr(policy.model, "noise_size", 0)  # of its noisy layers
        self._programs: dict[tuple[Any, ...], Callable[[Columns], Columns]] = {}
        self.check_mask: MaskCheck | None = None
        if has_mask(policy.observation_space):
            self.check_mask = MaskCheck(policy.observation_space, policy.action_space)
            if policy.distribution_class.masked is ActionDistribution.masked:
                raise ConfigError(
                    f"The observations have an {MASK}, which {policy.distribution_class.__name__} would ignore. "
                    "Give it a method masked(mask), or use Categorical."
                )

    def act(
        self,
        obs: Any,
        state: Any,
        prev_action: Any,
        prev_reward: Any,
        explore: bool,
        params: Mapping[str, Tensor] | None,
        exploration: Mapping[str, float],
    ) -> Columns:
        policy = self._policy
        step = Columns(obs=obs if type(obs) is np.ndarray else to_arrays(obs))
        if self.check_mask is not None:
            self.check_mask(step["obs"])
        if state is not None:
            step["state"] = to_arrays(state)
        if prev_action is not None:
            step["prev_action"], step["prev_reward"] = np.asarray(prev_action), np.asarray(prev_reward)
        rows = row_count(step["obs"])
        if explore:
            step["exploration"] = self.exploration_arrays(exploration)
            self._add_draws(step, rows)
        if params is not None or not policy.compile_plan.compiles_acting:
            return self._eager(step, params)
        key = (*step, form_of(step["obs"]))
        function = self._programs.get(key) or self._compile(key, step)
        return function(step)

    def host_draws(self, steps: int, rows: int) -> Columns:
        """For a rollout in tensors: the random numbers of each exploring step that `with_device_draws` cannot add."""
        for_actions = self._policy.distribution_class.noise not in TENSOR_NOISE
        draws = [Columns() for _ in range(steps if for_actions or self._noise_size else 1)]
        for each in draws:
            self._add_draws(each, rows, for_actions)
        return stack(draws)

    def with_device_draws(self, draws: Columns, obs: Any) -> Columns:
        if "noise" in draws:
            return draws
        policy = self._policy
        draw = TENSOR_NOISE[policy.distribution_class.noise]
        return Columns(draws, noise=draw(row_count(obs), policy.action_space, policy.device))

    def _add_draws(self, step: Columns, rows: int, for_actions: bool = True) -> None:
        policy = self._policy
        if for_actions:
            step["noise"] = policy.distribution_class.noise(policy.rng, rows, policy.action_space)
        if self._noise_size:
            step["model_noise"] = draw_factors(policy.rng, rows, self._noise_size)

    def exploration_arrays(self, given: Mapping[str, float]) -> dict[str, np.ndarray]:
        if given.keys() != self._exploration:
            for name in given.keys() - self._exploration:
                hint = did_you_mean(name, self._exploration)
                raise TreadleError(f"{type(self._policy).__name__} has no exploration setting '{name}'.{hint}")
            given = {**self._policy.exploration(self._policy.env_step), **given}
        if given != self._explored[0]:
            self._explored = dict(given), {name: np.array(value, np.float32) for name, value in given.items()}
        return self._explored[1]

    @torch.no_grad()
    def sample(self, step: Columns) -> dict[str, Any]:
        """The one definition of acting."""
        policy, hooks = self._policy, self._policy.hooks
        policy.set_training(False)
        step = Columns({"exploration": {}, **policy.normalized(step), "explore": "noise" in step})
        sampled = Columns(hooks.action_sampler_fn(policy, step))
        columns = {"action": sampled["action"]}
        if "state" in sampled:
            columns["state"] = sampled["state"]
        if hooks.extra_action_out_fn is not None:
            recorded = hooks.extra_action_out_fn(policy, step, sampled)
            refuse_reserved(policy, recorded)
            columns.update(recorded)
        return columns

    def _eager(self, step: Columns, params: Mapping[str, Tensor] | None = None) -> Columns:
        tensors = self._policy.on_device(step)
        if params is None:
            return to_host(self.sample(tensors))
        model, normalizer = self._policy.model, self._policy.normalizer
        names = params.keys() - (normalizer.statistics if normalizer else {})
        if unknown := names - model.state_dict().keys():
            raise TreadleError(f"params has {sorted(unknown)}, which the model does not. Use get_weights' names.")
        with normalizer.using(params) if normalizer else nullcontext():
            return to_host(with_weights(model, {name: params[name] for name in names}, self.sample, tensors))

    def _compile(self, key: tuple[Any, ...], step: Columns) -> Callable[[Columns], Columns]:
        if len(self._programs) >= _MOST_FORMS:
            return self._eager
        compile_plan = self._policy.compile_plan
        if not compile_plan.uses_graphs:
            self._eager(step)  # a fault in the hooks surfaces here, with a plain traceback
        with compile_plan.compiling_acting():
            if compile_plan.uses_graphs:
                graph = cuda_graph(self.sample, step, compile_plan.device, compile_plan.compiling_acting)
                self._programs[key] = lambda step: to_host(graph(step))
            else:
                self._programs[key] = native_program(self.sample, step, compile_plan.compiling_acting)
        return self._programs.get(key, self._eager)
