"""Choosing actions, with the policy's acting hooks written once and run eagerly or compiled."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from engine.data.batch import to_arrays
from engine.data.columns import Columns, form_of, row_count, stack
from engine.data.reserved import refuse_reserved
from engine.data.transfers import to_host
from engine.envs.masks import MASK, has_mask
from engine.errors import ConfigError, TreadleError, did_you_mean
from policies.execution.compile_plan import ACTING
from policies.execution.compiled import compiled
from policies.networks.distributions import TENSOR_NOISE, ActionDistribution, noises
from policies.networks.functional import with_weights
from policies.networks.masks import MaskCheck
from policies.networks.noisy import draw_factors

if TYPE_CHECKING:
    from policies.core.built import BuiltPolicy


class Actor:
    def __init__(self, policy: BuiltPolicy) -> None:
        self._policy = policy
        self._exploration = policy.exploration(0).keys()
        self._explored: tuple[dict[str, float], dict[str, np.ndarray]] = {}, {}  # the latest, as given and as arrays
        self._noise_size = getattr(policy.model, "noise_size", 0)  # of its noisy layers
        self._compiled = compiled(self.sample, policy.compile_plan, ACTING)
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
        step = Columns(obs=obs if type(obs) is np.ndarray else to_arrays(obs))
        if self.check_mask is not None:
            self.check_mask(step["obs"])
        if state is not None:
            step["state"] = to_arrays(state)
        if prev_action is not None:
            step["prev_action"], step["prev_reward"] = np.asarray(prev_action), np.asarray(prev_reward)
        if explore:
            step["exploration"] = self.exploration_arrays(exploration)
            step.update({name: each[0] for name, each in self._draws(1, row_count(step["obs"])).items()})
        return self._function_for(step)(step) if params is None else self._with_params(step, params)

    def exploring(self, steps: int, rows: int, exploration: Mapping[str, float]) -> Callable[[Any, Any], Columns]:
        """`act` for the next so many exploring steps, from arrays of observations and the memory. It is quicker."""
        draws, arrays, check_mask = self._draws(steps, rows), self.exploration_arrays(exploration), self.check_mask
        turns, function = iter(range(steps)), None

        def act(obs: Any, memory: Mapping[str, Any]) -> Columns:
            nonlocal function
            if check_mask is not None:
                check_mask(obs)
            step, turn = Columns(obs=obs, **memory, exploration=arrays), next(turns)
            for name, values in draws.items():
                step[name] = values[turn]
            function = function or self._function_for(step)
            return function(step)

        return act

    def host_draws(self, steps: int, rows: int) -> Columns:
        """For a rollout in tensors: the random numbers of each exploring step that `with_device_draws` cannot add."""
        draws = self._draws(steps, rows, self._policy.distribution_class.noise not in TENSOR_NOISE)
        return Columns({name: stack(each) if type(each) is list else each for name, each in draws.items()})

    def with_device_draws(self, draws: Columns, obs: Any) -> Columns:
        if "noise" in draws:
            return draws
        policy = self._policy
        draw = TENSOR_NOISE[policy.distribution_class.noise]
        return Columns(draws, noise=draw(row_count(obs), policy.action_space, policy.device))

    def _draws(self, steps: int, rows: int, for_actions: bool = True) -> dict[str, Any]:
        """By column, a sequence with the random numbers of each step. They are the same however steps are grouped."""
        policy, kind = self._policy, self._policy.distribution_class
        if not self._noise_size:
            return {"noise": noises(kind, policy.rng, steps, rows, policy.action_space)} if for_actions else {}
        draws: dict[str, Any] = defaultdict(list)
        for _ in range(steps):
            if for_actions:
                draws["noise"].append(kind.noise(policy.rng, rows, policy.action_space))
            draws["model_noise"].append(draw_factors(policy.rng, rows, self._noise_size))
        return draws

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

    def _function_for(self, step: Columns) -> Callable[[Columns], Columns]:
        """From such a step to arrays."""
        function = self._compiled.find(step, form=(*step, form_of(step["obs"]))) or self._compiled.eager
        return function if self._policy.device.type == "cpu" else lambda step: to_host(function(step))

    def _with_params(self, step: Columns, params: Mapping[str, Tensor]) -> Columns:
        tensors = self._policy.on_device(step)
        model, normalizer = self._policy.model, self._policy.normalizer
        names = params.keys() - (normalizer.statistics if normalizer else {})
        if unknown := names - model.state_dict().keys():
            raise TreadleError(f"params has {sorted(unknown)}, which the model does not. Use get_weights' names.")
        with normalizer.using(params) if normalizer else nullcontext():
            return to_host(with_weights(model, {name: params[name] for name in names}, self.sample, tensors))
