"""The class behind every policy that `build_policy` makes."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, Generic, TypeVar, Unpack, overload

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from engine.config.schedules import value_at
from engine.data.batch import make_batch, to_arrays, to_tensors
from engine.data.columns import Columns, concatenate, map_columns, row_count, select
from engine.data.returns import trace_continues
from engine.data.transfers import copied, device_of, opened, to_device, to_host
from engine.devices import choose_device
from engine.envs.masks import has_mask
from engine.envs.spaces import is_saved_space, space_from_state, space_to_state
from engine.errors import ConfigError, TreadleError, did_you_mean
from engine.seeding import seeded_weights
from policies.core import defaults as default_hooks
from policies.core.adaptation import Params, inner_step, trainable
from policies.core.agent_assignment import AgentAssignment, OtherAgents
from policies.core.batch_layout import check_layout, with_layout
from policies.core.coefficients import Coefficients
from policies.core.contract import Gradients, Policy, Recipe, Stages
from policies.core.hooks import HOOK_NAMES, TRACED_IN_ACTING, TRACED_IN_UPDATE, Hook, HookArguments, Hooks, P
from policies.core.model_choice import choose_model, size_lazy_layers
from policies.core.normalizer import Normalizer, shares_trunk
from policies.core.runtime import Runtime
from policies.core.settings import OnPolicySettings, PolicySettings, TrainsOn, with_defaults
from policies.core.targets import Target
from policies.core.unused import check_learning_settings, hooks_read
from policies.execution.actor import Actor
from policies.execution.compile_plan import CompilePlan
from policies.execution.compiled import Compiled
from policies.execution.policy_plan import plan_for
from policies.execution.policy_updater import PolicyUpdater
from policies.extensible import is_own_key
from policies.networks.bounded import ActionScale
from policies.networks.distributions import ActionDistribution
from policies.networks.flattening import single_precision
from policies.networks.masks import mask_of
from policies.networks.run_config import offering

S_co = TypeVar("S_co", bound=PolicySettings, covariant=True)
S = TypeVar("S", bound=PolicySettings)
Acted = tuple[np.ndarray, Any, dict[str, np.ndarray]]  # the actions, the next state, and the columns to record


class Arguments(HookArguments[P], total=False):
    """The keywords of `build_policy` and `with_updates`, but for `settings`, for type checkers."""

    trains_on: TrainsOn | None
    defaults: Mapping[str, Any] | None
    batch_multiple: int
    tolerates_lag: bool
    needs_order: bool
    recipe: Recipe | None
    stages: Stages | None
    compile: bool | None


class BuiltPolicy(Policy, Generic[S_co]):
    """Runs its class's hooks. They see `model`, `target`, `cfg`, `coefs`, `rng`, `device` and the two spaces.

    In `BuiltPolicy[PPOSettings]`, `cfg` has that type. In a bare `BuiltPolicy` it may have any key.

    Args:
        cfg: The `policy` group of a config.
        model: Your own network, in place of the one that `policy.model.type` or `make_model` gives.
        seed, device, compile: By default the runtime's. With `compile=True`, a `model` or encoder of yours that
            cannot be compiled is an error.
        seat: Its place among several agents, which a `PolicyGroup` gives.
        runtime: What it knows of its run; by default that of the current task.
    """

    hooks: ClassVar[Hooks] = default_hooks.HOOKS
    settings: ClassVar[type[PolicySettings]] = OnPolicySettings
    batch_multiple: ClassVar[int] = 1
    consent: ClassVar[Mapping[str, bool | None]] = {}  # the `compile` that each traced hook was given with
    action_scale: ActionScale  # once `scale_actions` has run

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        cfg: Mapping[str, Any] | None = None,
        *,
        model: nn.Module | None = None,
        seed: int | None = None,
        device: str | None = None,
        compile: bool | None = None,
        seat: AgentAssignment | None = None,
        runtime: Runtime | None = None,
    ) -> None:
        if not (isinstance(observation_space, Space) and isinstance(action_space, Space)):
            raise ConfigError(f"{type(self).__name__} takes (envs.observation_space, envs.action_space, cfg.policy).")
        self._cfg: Any = self.settings.check(cfg, "policy")
        runtime = runtime or Runtime.current()
        self.runtime = runtime if compile is None else replace(runtime, compile=compile)
        self.observation_space, self.action_space, self.seat = observation_space, action_space, seat
        self.device = choose_device(device or runtime.device)
        self.rng = runtime.new_rng() if seed is None else np.random.default_rng(seed)
        self.coefs = Coefficients(dict(self.cfg.learn), self.device)
        self.env_step = 0
        self.targets: list[Target] = []
        self.compiled_functions: dict[str, Compiled] = {}  # those of its hooks, by name
        self._lock = threading.RLock()
        self._has_own_seed = seed is not None
        self._masked = has_mask(observation_space)
        sequence, nstep = getattr(self.cfg, "sequence", None), getattr(self.cfg, "nstep", 1)
        self.takes_sequences = sequence is not None
        self.sequence_steps = 0 if sequence is None else sequence.burn_in + sequence.length + nstep - 1
        self.adapts = self.hooks.inner_loss_fn is not None
        self.adapts_to_tasks = self.adapts and hasattr(getattr(self.cfg, "collect", None), "tasks")
        self.postprocesses = self.hooks.postprocess_fn is not None
        self.stops_at_target_kl = not (is_own_key(self.cfg.learn, "target_kl") or hooks_read(self.hooks, "target_kl"))
        self._set_up_normalizer(shares_trunk=False)
        owner = f"policy {seat.name}" if seat else "policy"
        with seeded_weights(runtime.seed if seed is None else seed, owner), offering(runtime.cfg):
            self._run("validate_spaces")
            self._run("before_init")
            self._set_up_model(model)
            if self.cfg.normalize.rewards == "auto" and shares_trunk(self.model, self.recurrent):
                self._set_up_normalizer(shares_trunk=True)
            self._run("before_loss_init")
            own = {"model": model is not None or self.cfg.model.type, "encoder": self.cfg.model.has_own_encoder}
            consent = {name: compile or self.cfg.model.compile for name in own if own[name]}
            if self.device.type == "cpu":
                runtime.add_threads_for(self.model)
            self.compile_plan: CompilePlan = plan_for(self, {**self.consent, **consent})
            self._updater: PolicyUpdater = PolicyUpdater(self)
            self._actor: Actor = Actor(self)
            self._run("after_init")
        check_learning_settings(self)

    @overload
    @classmethod
    def with_updates(
        cls, name: str | None = None, *, settings: type[S], **arguments: Unpack[Arguments["BuiltPolicy[S]"]]
    ) -> type["BuiltPolicy[S]"]: ...

    @overload
    @classmethod
    def with_updates(
        cls, name: str | None = None, *, settings: None = None, **arguments: Unpack[Arguments["BuiltPolicy[S_co]"]]
    ) -> type["BuiltPolicy[S_co]"]: ...

    @classmethod
    def with_updates(
        cls,
        name: str | None = None,
        *,
        trains_on: TrainsOn | None = None,
        settings: type[PolicySettings] | None = None,
        defaults: Mapping[str, Any] | None = None,
        batch_multiple: int | None = None,
        tolerates_lag: bool | None = None,
        needs_order: bool | None = None,
        recipe: Recipe | None = None,
        stages: Stages | None = None,
        compile: bool | None = None,
        **hooks: Any,
    ) -> type["BuiltPolicy"]:
        """A policy like this one, but for the given arguments of `build_policy`."""
        name = name or cls.__name__
        for hook, function in hooks.items():
            if hook not in HOOK_NAMES:
                raise ConfigError(f"{name}: there is no hook '{hook}'.{did_you_mean(hook, HOOK_NAMES)}")
            if function is not None and not callable(function):
                raise ConfigError(f"{name}: {hook} should be a function (got {function!r}).")
        traced = {hook for hook in hooks.keys() & (TRACED_IN_ACTING | TRACED_IN_UPDATE) if hooks[hook] is not None}
        settings = settings or cls.settings
        members = {
            "hooks": Hooks(**{**vars(cls.hooks), **hooks}),
            "trains_on": trains_on or cls.trains_on,
            "settings": with_defaults(settings, defaults) if defaults else settings,
            "batch_multiple": batch_multiple or cls.batch_multiple,
            "tolerates_lag": cls.tolerates_lag if tolerates_lag is None else tolerates_lag,
            "needs_order": cls.needs_order if needs_order is None else needs_order,
            "recipe": recipe or cls.recipe,
            "stages": {**cls.stages, **(stages or {})},
            "consent": {hook: given for hook, given in cls.consent.items() if hook not in hooks}
            | dict.fromkeys(traced, compile),
            "__module__": cls.__module__,
        }
        return type(name, (cls,), members)

    @cached_property
    def cfg(self) -> S_co:
        """The checked settings. It is cached so that `noting_cfg` can tell whether a hook asks for them."""
        return self._cfg

    def noting_cfg(self, hook: Hook) -> tuple[Any, bool]:
        """What the hook gives, and whether it looked at `cfg`."""
        self._cfg = self.cfg
        del self.cfg
        return hook(self), "cfg" in vars(self)

    @property
    def input_space(self) -> Space:
        """The space of the observations that the model gets, which are normalised if that is on."""
        return self.observation_space if self.normalizer is None else self.normalizer.input_space

    @property
    def target(self) -> Any:
        """The target network that `add_target` made first."""
        if not self.targets:
            raise TreadleError(f"{type(self).__name__} has no target network. Call policy.add_target() in after_init.")
        return self.targets[0].network

    @property
    def updates(self) -> int:
        return self._updater.count

    @property
    def optimizers(self) -> Mapping[str, Any]:
        """By phase."""
        return self._updater.optimizers

    def add_target(self, network: nn.Module | None = None, into: nn.Module | None = None) -> nn.Module:
        """A copy of `network` (by default the model) that follows it as `policy.learn.target_*` says.

        `into` is a copy that exists already, such as one that the model acts with.
        """
        learn = self._cfg.learn
        if not hasattr(learn, "target_tau"):
            raise ConfigError(
                f"{type(self).__name__}'s settings do not say how a target network moves. Give policy.learn the keys "
                "target_tau, target_period and target_period_unit, or build on OffPolicySettings."
            )
        online = self.model if network is None else network
        self.targets.append(Target(online, learn.target_tau, learn.target_period, learn.target_period_unit, into))
        return self.targets[-1].network

    def distribution(self, obs: Any, outputs: Tensor | None = None) -> ActionDistribution:
        """The distribution over actions at these observations, within their `action_mask` if they have one.

        `outputs` takes the place of the model's, such as a target network's or those that were recorded while acting.
        """
        if outputs is None and self.recurrent:
            raise TreadleError(
                f"{type(self).__name__}'s model is recurrent, so observations alone give no distribution. "
                "Use predict_rows(policy, batch).distribution."
            )
        distribution = self.distribution_class(self.model(obs) if outputs is None else outputs, self.action_space)
        return distribution.masked(mask_of(obs)) if self._masked else distribution

    def compute_actions(
        self,
        obs: Any,
        state: Any = None,
        prev_action: np.ndarray | None = None,
        prev_reward: np.ndarray | None = None,
        explore: bool = True,
        *,
        params: Params | list[Params] | None = None,
        **exploration: float,
    ) -> Acted:
        if state is None and (self.recurrent or (explore and self._carries_state)):
            raise TreadleError(
                f"{type(self).__name__} remembers its episode, so compute_actions needs `state`: get_initial_state() "
                "stacked for each observation, and after that the state that the last call returned."
            )
        with self._lock:
            if isinstance(params, list):
                extras = self._act_in_shares([obs, state, prev_action, prev_reward], explore, params, exploration)
            else:
                extras = self._actor.act(obs, state, prev_action, prev_reward, explore, params, exploration)
        return extras.pop("action"), extras.pop("state", None), extras

    def exploring(self, steps: int, rows: int, exploration: Mapping[str, float]) -> Callable[[Any, Any], Acted]:
        """For a collector: a quicker `compute_actions` for the next so many steps, of observations and a memory."""
        with self._lock:
            act = self._actor.exploring(steps, rows, exploration)

        def compute_actions(obs: Any, memory: Mapping[str, Any]) -> Acted:
            with self._lock:
                extras = act(obs, memory)
            return extras.pop("action"), extras.pop("state", None), extras

        return compute_actions

    @contextmanager
    def acting(self) -> Iterator[Actor]:
        """For a collector that takes many steps in tensors. No other thread changes the weights meanwhile."""
        with self._lock:
            yield self._actor

    def act_on_tensors(self, step: Columns) -> dict[str, Any]:
        """What `compute_actions` runs, for a tracer: from `obs` and any `state` to `action` and the next."""
        return self._actor.sample(step)

    def get_initial_state(self) -> Any:
        return self.model.initial_state() if self.recurrent else self._run("initial_state_fn")

    def exploration(self, env_step: int) -> dict[str, float]:
        if self.hooks.exploration_fn is not None:
            return self.hooks.exploration_fn(self, env_step)
        return {name: value_at(schedule, env_step) for name, schedule in getattr(self.cfg, "explore", ())}

    def postprocess_trajectory(self, batch: Any, other_agent_batches: Mapping[str, Any] | None = None) -> Any:
        if self.hooks.postprocess_fn is None:
            return batch
        rows = self.postprocessed_on_device(copied(to_tensors(batch)), other_agent_batches)
        return make_batch(rows if device_of(to_tensors(batch)) else to_host(rows))

    def postprocessed_on_device(self, batch: Any, other_agent_batches: Mapping[str, Any] | None = None) -> Columns:
        """The columns of `postprocess_trajectory`, left where the update will want them. They may be the batch's."""
        rows, postprocess = self.on_device(batch), self.hooks.postprocess_fn
        if postprocess is None:
            return rows
        count = row_count(rows)
        if "cut" not in rows:
            rows["cut"] = torch.arange(count, device=self.device) == count - 1
        together = getattr(postprocess, "across_episodes", False)
        ends = [count] if together else (np.flatnonzero(~trace_continues(rows)) + 1).tolist()
        fragments = []
        with self._lock, torch.no_grad():
            self.set_training(False)
            for start, end in zip([0, *ends], ends, strict=False):
                part, others = slice(start, end), other_agent_batches or {}
                others = others.rows(part, self.device) if isinstance(others, OtherAgents) else others
                fragments.append(self._postprocessed(rows if len(ends) == 1 else select(rows, part), others))
        if len(ends) == 1:  # only what the hook made is copied, since it may write there again
            return Columns(
                {name: made if made is rows.get(name) else copied(made) for name, made in fragments[0].items()}
            )
        return map_columns(lambda *parts: torch.cat(parts), *fragments)

    def prepare(self) -> None:
        if not self._has_own_seed and self.runtime.is_stale():
            raise ConfigError(
                f"{type(self).__name__} was built before the task started, so seed, run.device and run.compile "
                "did not reach it. Build it inside `with task.start(cfg):`, or pass it seed=."
            )
        self.compile_plan.prepare()

    def advance(self, env_step: int) -> None:
        if env_step == self.env_step:
            return
        with self._lock:
            self.coefs.advance(env_step)
            for target in self.targets:
                target.count("env_steps", self.env_step, env_step)
            self.env_step = env_step

    def learn_on_batch(self, batch: Any) -> dict[str, Any]:
        with self._lock:
            return self._updater.update(self._rows_to_update_on(batch))

    def learn_in_turn(self, batches: Iterable[Any]) -> list[dict[str, float]]:
        """The stats of `learn_on_batch` on each. On a device that is faster, since it waits for the last alone."""
        with self._lock:
            return self._updater.update_in_turn(map(self._rows_to_update_on, batches))

    def adapt(self, batch: Any, params: Params | None = None) -> dict[str, Tensor]:
        if not self.adapts:
            raise TreadleError(f"{type(self).__name__} does not adapt. Give it an inner_loss_fn, or use maml.")
        with self._lock, torch.enable_grad():
            self.set_training(True)
            start = {name: (params or {}).get(name, own) for name, own in trainable(self).items()}
            start = {name: weight.detach().to(self.device).requires_grad_() for name, weight in start.items()}
            stepped, _ = inner_step(self, start, self.normalized(self._rows(batch)), differentiable=False)
            return {name: weight.detach().clone() for name, weight in stepped.items()}

    def end_training_pass(self, stats: Mapping[str, float]) -> None:
        self._run("after_training_pass", stats)

    def compute_gradients(self, batch: Any) -> tuple[Gradients, dict[str, Any]]:
        with self._lock:
            return self._updater.compute_gradients(self._rows(batch))

    def apply_gradients(self, gradients: Gradients) -> None:
        with self._lock:
            self._updater.apply_gradients(gradients)

    def learn_by(self, loss_fn: Hook, batch: Any) -> dict[str, Any]:
        """One eager step on another loss, through the policy's own clipping and optimiser. It is no counted update."""
        with self._lock:
            return self._updater.step_on(loss_fn, self.on_device(batch))

    def compute_td_error(self, batch: Any, loss_fn: Hook | None = None) -> np.ndarray:
        """The error for each row, in batch order, without an update: of the policy's loss, or of another."""
        with self._lock:
            return self._updater.errors(self._rows(batch) if loss_fn is None else self.on_device(batch), loss_fn)

    def get_weights(self) -> dict[str, Tensor]:
        with self._lock:
            weights = _copied(self._live_weights())
            return weights if self.normalizer is None else self.normalizer.without_unused(weights)

    def set_weights(self, weights: Mapping[str, Tensor]) -> None:
        weights = weights if self.normalizer is None else self.normalizer.completed(weights)
        # Checked first, since torch would load the part that fits before it complains.
        given, own = ({(k, tuple(v.shape)) for k, v in each.items()} for each in (weights, self._live_weights()))
        if given != own:
            name, shape = min(given ^ own)
            raise TreadleError(f"The weights do not fit {type(self).__name__}'s model, starting with {name} {shape}.")
        with self._lock:
            if self.normalizer is not None:
                self.normalizer.set_statistics(weights)
                weights = {name: each for name, each in weights.items() if name not in self.normalizer.statistics}
            self.model.load_state_dict(weights)

    def state_dict(self) -> dict[str, Any]:
        with self._lock:
            return {
                "name": type(self).__name__,
                "observation_space": space_to_state(self.observation_space),
                "action_space": space_to_state(self.action_space),
                "weights": self.get_weights(),
                "targets": [_copied(target.network.state_dict()) for target in self.targets],
                "updater": self._updater.state_dict(),
                "coefficients": self.coefs.changed(self.env_step),
                "env_step": self.env_step,
                "rng": self.rng.bit_generator.state,
            }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name in ("observation_space", "action_space"):
            if not is_saved_space(own := getattr(self, name), state[name]):
                raise ConfigError(
                    f"The {name} is now {own}, but the policy was saved with {space_from_state(state[name])}. "
                    "Put env.id, env.kwargs and env.wrappers back as they were."
                )
        with self._lock:
            self.set_weights(state["weights"])
            for target, weights in zip(self.targets, state["targets"], strict=True):
                target.network.load_state_dict(weights)
            self._updater.load_state_dict(state["updater"])
            if self.updates and self.normalizer is not None:
                self.normalizer.keep_raw_rewards()
            self.coefs.restore(state["coefficients"], state["env_step"])
            self.env_step = state["env_step"]
            self.rng.bit_generator.state = state["rng"]

    def on_device(self, batch: Any) -> Columns:
        return to_device(batch, self.device)

    def normalized(self, columns: Columns) -> Columns:
        """Raw columns of tensors as the hooks and the model see them."""
        return single_precision(columns if self.normalizer is None else self.normalizer.normalized(columns))

    def set_training(self, training: bool) -> None:
        if self.model.training != training:
            self.model.train(training)

    def _act_in_shares(
        self, inputs: list[Any], explore: bool, params: list[Params], exploration: Mapping[str, float]
    ) -> Columns:
        inputs = [None if each is None else to_arrays(each) for each in inputs]
        count, shares = row_count(inputs[0]), []
        if not 0 < len(params) <= count:
            raise TreadleError(f"params is a list of {len(params)} sets of weights, for {count} observations.")
        for index, own in enumerate(params):
            rows = slice(count * index // len(params), count * (index + 1) // len(params))
            obs, state, prev_action, prev_reward = (None if each is None else select(each, rows) for each in inputs)
            shares.append(self._actor.act(obs, state, prev_action, prev_reward, explore, own, exploration))
        return concatenate(shares)

    def _set_up_normalizer(self, shares_trunk: bool) -> None:
        settings = self.cfg.normalize
        if settings.observations or settings.rewards is True or shares_trunk:
            self.normalizer = Normalizer(settings, self.observation_space, self.device, self._lock, shares_trunk)

    def _set_up_model(self, given: nn.Module | None) -> None:
        chosen, kind = choose_model(self, given)
        self.distribution_class: Any = kind
        self.model: Any = chosen.to(self.device)
        size_lazy_layers(self)
        self.recurrent = getattr(self.model, "initial_state", lambda: None)() is not None
        self._carries_state = self.get_initial_state() is not None
        self.needs_order = self.needs_order or (self.recurrent and not self.takes_sequences)
        if self.recurrent and self.hooks.action_sampler_fn is default_hooks.sample_action:
            raise ConfigError(
                f"{type(self).__name__} cannot train a recurrent model, and {type(self.model).__name__} has "
                "initial_state(). Use r2d2, ppo, a2c, a3c, impala or appo, or a model with no memory."
            )

    def _live_weights(self) -> dict[str, Tensor]:
        return {**self.model.state_dict(), **(self.normalizer.statistics if self.normalizer else {})}

    def _postprocessed(self, raw: Columns, other_agent_batches: Mapping[str, Any]) -> Columns:
        given = self.normalized(raw)
        columns = Columns(given)
        columns.update(self._run("postprocess_fn", columns, other_agent_batches) or {})
        return self.on_device(columns if self.normalizer is None else self.normalizer.raw_again(columns, given, raw))

    def _rows_to_update_on(self, batch: Any) -> Columns:
        """Compiled code moves a batch to the device by itself."""
        read = opened if self.compile_plan.uses_graphs else to_arrays
        rows = self._rows(batch, read if self.compile_plan.compiles else None)
        return with_layout(self, rows) if self.needs_order else rows

    def _rows(self, batch: Any, read: Callable[[Any], Columns] | None = None) -> Columns:
        rows = (read or to_tensors)(batch)
        check_layout(self, rows)
        if self.hooks.noise_fn is not None and (drawn := self.hooks.noise_fn(self, row_count(rows))):
            rows = Columns({**(read or to_tensors)(Columns(drawn)), **rows})  # a batch with its own can be repeated
        return rows if read else self.on_device(rows)

    def _run(self, hook: str, *args: Any) -> Any:
        function = getattr(self.hooks, hook)
        return None if function is None else function(self, *args)


def is_built_in(policy: Policy, method: str) -> bool:
    """Whether the policy has this method as `build_policy` gives it, so that a quicker way does the same."""
    return getattr(getattr(policy, method), "__func__", None) is getattr(BuiltPolicy, method)


def _copied(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in weights.items()}
