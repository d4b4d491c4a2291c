"""`make_envs`: the environments of one collector or evaluator."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any, cast

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, VectorEnv

from engine.config.env_settings import EnvSettings
from engine.config.schema import EngineSettings
from engine.config.sizes import check_sizes
from engine.data.batch import to_arrays
from engine.data.columns import map_columns
from engine.devices import choose_device
from engine.envs.atari import ENVPOOL_OPTIONS, is_ale_vector
from engine.envs.batched import as_vector_if_batched
from engine.envs.carried import Carried, Moments, freeze_moments, moments_fit, moments_in, normalisers, pooled
from engine.envs.categories import CategoryCheck
from engine.envs.faster import faster_versions
from engine.envs.finite import FiniteCheck
from engine.envs.frames import first_frames, stacked_space, stacked_step
from engine.envs.given_vectors import check_distant_members
from engine.envs.infos import InfoNumbers, InfoReader
from engine.envs.kept_info import InfoPacker
from engine.envs.layers import chains_of, layers_of, time_limit
from engine.envs.mask_method import METHOD, TURN_OFF, offers_masks, with_method_masks
from engine.envs.masks import InfoMasks, gives_mask, has_mask, mask_size, masked_space, with_mask
from engine.envs.pool import Pool
from engine.envs.processes import EnvProcesses
from engine.envs.sources import EnvFactory, env_factory
from engine.envs.tensor.backend import TensorBackend, copied_to_host
from engine.envs.tensor.copies import TensorCopies
from engine.envs.tensor.sources import tensor_copies
from engine.envs.tensor.vector import TensorVector
from engine.envs.vector import (
    NOT_REPLAYABLE,
    GivesTensorsError,
    SerialStepper,
    Step,
    SubprocessStepper,
    VectorBackend,
    VectorStepper,
)
from engine.envs.widths import built_within_memory, widths_of
from engine.envs.wrappers import for_evaluation, for_training
from engine.errors import ConfigError
from engine.notices import log
from engine.runner.roles import Role
from engine.runner.task import task
from engine.seeding import derive_seed

_PER_COPY = ("reward", "terminated", "truncated", "valid")


class Envs:
    """A group of environments. One is built to learn the spaces; the rest start on the first `reset`."""

    def __init__(
        self, factory: EnvFactory, count: int, seed: int, settings: EnvSettings, evaluation: bool = False
    ) -> None:
        self._build = partial(_with_method_masks, factory) if settings.reads_mask_method else factory
        self.example = example = self._build()
        self.obs: Any = None  # what to act on next; None until the first reset
        self.source: Any = None  # what `make_envs` was given in place of `env.id`
        self.checkpoint_name = "eval_envs" if evaluation else "envs"
        self._factory, self._settings, self._evaluation = factory, settings, evaluation
        self._first_seed = self._seed = seed
        if isinstance(example, VectorEnv):
            if settings.subprocess:
                raise ConfigError("env.subprocess cannot apply to a vector environment, which steps itself. Unset it.")
            self.num_envs = example.num_envs
            self.own_observation_space, self.action_space = (
                example.single_observation_space,
                example.single_action_space,
            )
        else:
            self.num_envs = count
            self.own_observation_space, self.action_space = example.observation_space, example.action_space
        self.frames, self.frame_padding = settings.frame_stack, settings.frame_padding
        self._numbers = InfoNumbers(settings.info_keys) if settings.info_keys and not evaluation else None
        use, self.name = "Evaluation" if evaluation else "Training", type(self._inner).__name__
        names = [f"{use} environment {index} ({self.name})" for index in range(self.num_envs)]
        self._finite = FiniteCheck(names, takes_wrappers=not isinstance(example, TensorCopies))
        bare = layers_of(example)[0]
        self._processes = EnvProcesses(bare) if isinstance(bare, AsyncVectorEnv) and not bare.closed else None

    @cached_property
    def observation_space(self) -> spaces.Space:
        """What the policy sees: the environment's own, with its mask and stacked."""
        masks = self._infos.masks
        space = (
            self.own_observation_space
            if masks is None
            else masked_space(self.own_observation_space, masks.to_act_on.shape[1])
        )
        return space if self.frames == 1 else stacked_space(space, self.frames)

    @property
    def tensor_backend(self) -> TensorBackend | None:
        """What steps them in tensors, if anything does. A vector environment shows that at its first reset."""
        backend = self.example if isinstance(self.example, TensorCopies) else vars(self).get("_backend")
        return backend if isinstance(backend, TensorBackend) else None

    @property
    def device(self) -> torch.device | None:
        """Where the environments' own functions take and give tensors. None if they work in NumPy."""
        return None if self.tensor_backend is None else self.tensor_backend.device

    @property
    def in_subprocesses(self) -> bool:
        return self._settings.subprocess

    @property
    def time_limit(self) -> int | None:
        return time_limit(self.example.env if isinstance(self.example, TensorCopies) else self.example)

    @property
    def normaliser_names(self) -> list[str]:
        """Of the wrappers that keep running statistics of the observations."""
        return [type(layer).__name__ for layer, _ in normalisers(chains_of(self.example)[0])]

    def statistics(self) -> list[Moments]:
        """For each of those, the moments of all that the environments have seen."""
        if not self.normaliser_names:
            return []
        backend = vars(self).get("_backend")
        each = backend.moments() if isinstance(backend, SubprocessStepper) else map(moments_in, self._chains)
        return [pooled(moments) for moments in zip(*each, strict=True)]

    def use_statistics(self, statistics: list[Moments]) -> bool:
        """Normalise by these from now on. False, and nothing changes, if they are of other wrappers."""
        if not moments_fit(chains_of(self.example)[0], statistics):
            return False
        if statistics and isinstance(backend := self._backend, SubprocessStepper):
            backend.freeze_moments(statistics)
        for chain in self._chains:
            freeze_moments(chain, statistics)
        return True

    def reset(self) -> Any:
        """Start new episodes everywhere, with seeds that no earlier reset used."""
        try:
            obs = self._backend.reset(self._seed)
        except GivesTensorsError as found:
            self._backend = TensorVector(cast(VectorEnv, self.example), found.device, self._infos)
            obs = self._backend.reset(self._seed)
        self._seed = derive_seed(self._seed, "reset")
        self._finite.on_reset(obs)
        self.check_categories(obs)
        if (masks := self._infos.masks) is not None:
            obs = self._with_mask(obs, masks.to_act_on)
        self.obs = obs if self.frames == 1 else first_frames(obs, self.frames, self.frame_padding)
        return self.obs

    def step(self, actions: np.ndarray) -> Step:
        """As `advance`, with plain lists for the rewards and the flags."""
        step = self.advance(actions)
        return step._replace(**{name: getattr(step, name).tolist() for name in _PER_COPY})

    def advance(self, actions: np.ndarray) -> Step:
        step = self._backend.step(actions)
        self.check(step, actions)
        if (packer := self._infos.packer) is not None and self.tensor_backend is None:
            step = step._replace(info=packer.rows.copy())
        if (masks := self._infos.masks) is not None:
            next_obs = self._with_mask(step.next_obs, masks.after_step)
            step = step._replace(next_obs=next_obs, obs=self._with_mask(step.obs, masks.to_act_on))
        if self.frames > 1:
            step = stacked_step(step, self.obs, self.frames, self.frame_padding)
        self.obs = step.obs
        return step

    def check(self, step: Step, actions: np.ndarray) -> None:
        """Refuse a step whose numbers are not finite, or are outside their categories."""
        self._finite.on_step(step, actions)
        self.check_categories(step.obs)  # a last observation may lie outside, since nothing acts on it

    def check_from(self, episode_steps: list[int]) -> None:
        """For steps that did not go through `step`: the next to be checked comes after this many of each episode."""
        self._finite.episode_steps = episode_steps

    def others(self, purpose: str, count: int | None = None) -> "Envs":
        """More of the same, with seeds of their own, for steps that are not training's. The caller closes them."""
        seed = derive_seed(self._first_seed, purpose)
        others = Envs(self._factory, count or self.num_envs, seed, self._settings, True)
        if others.example.unwrapped is self.example.unwrapped:
            raise ConfigError(f"{purpose} needs environments of its own. Give env= a function that builds a new one.")
        return others

    def take_own_returns(self) -> dict[int, float]:
        """Of the episodes that have just ended, where a wrapper shaped the rewards for training: the true returns."""
        returns, self._infos.own_returns = self._infos.own_returns, {}
        return returns

    def keep_info(self, size: int, wanted: Collection[object], setting: str) -> None:
        """From now on, give each step its `info`, packed in the `size` bytes that this `setting` allows."""
        self._infos.pack_with(InfoPacker(self.num_envs, size, wanted, setting))

    def take_info(self) -> dict[str, list[float]]:
        """The values that `env.info_keys` have had since the last call."""
        return {} if self._numbers is None else self._numbers.take()

    def state_dict(self) -> dict[str, Any]:
        """The next seed and, in training, the episodes under way. Each evaluation begins with a reset."""
        state: dict[str, Any] = {"seed": self._seed}
        if self._evaluation:
            return state
        if statistics := self.statistics():
            state["statistics"] = statistics
        if self.obs is None:
            return state
        episodes = self._backend.episodes()
        if episodes is None and any(carried := [Carried(chain).state() for chain in self._chains]):
            state["carried"] = carried  # episodes that can be played again hold their own
        return {
            **state,
            "obs": copied_to_host(self.obs),
            "episode_steps": self._finite.episode_steps,
            "episodes": episodes,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Play the saved episodes again. If that fails `obs` is None, and the next reset has fresh seeds."""
        self._seed, self.obs = state["seed"], None
        if "obs" not in state:
            return
        if (count := len(state["episode_steps"])) != self.num_envs:
            raise ConfigError(f"The run was saved with env.num_envs={count}, which cannot change. Set that.")
        for chain, carried in zip(self._chains, state.get("carried", ()), strict=False):
            Carried(chain).restore(carried)
        problems = [NOT_REPLAYABLE] if state["episodes"] is None else self._backend.replay(state["episodes"])
        for index, problem in enumerate(problems):
            if problem is not None:
                log.warning(
                    f"Environment {index} cannot go on from where it was saved: {problem}. All environments start "
                    "new episodes, so this run will differ from one that never stopped."
                )
                return
        self.obs, self._finite.episode_steps = map_columns(np.copy, to_arrays(state["obs"])), state["episode_steps"]

    def attribute(self, name: str) -> Any | None:
        """An attribute of one environment, under whatever wrappers it has."""
        if isinstance(self.example, TensorCopies):
            return getattr(self._inner, name, None)
        return _attribute(self.example, name)

    def call(self, name: str, *arguments: Any) -> None:
        """Call a method of every environment, under whatever wrappers it has."""
        self._backend.call(name, *arguments)

    def rng(self, purpose: str) -> np.random.Generator:
        """A generator that depends on the next reset's seed, and so needs no saving."""
        return np.random.default_rng(derive_seed(self._seed, purpose))

    def close(self) -> None:
        if self._numbers is not None:
            self._numbers.name_unseen()
        backend = vars(self).pop("_backend", None)
        with self._processes.closing() if self._processes else nullcontext():
            if backend is not None:
                backend.close()
            if backend is None or self._settings.subprocess:
                self.example.close()

    @property
    def _inner(self) -> object:
        return self.example.env if isinstance(self.example, TensorCopies) else self.example.unwrapped

    @property
    def _chains(self) -> list[list[Any]]:
        """Of the environments that have been built in this process."""
        return [chain for env in vars(self).get("_copies", [self.example]) for chain in chains_of(env)]

    @cached_property
    def _copies(self) -> list[gym.Env]:
        return with_copies(self.example, self._build, self.num_envs)

    @cached_property
    def check_categories(self) -> CategoryCheck:
        return CategoryCheck(self.own_observation_space)

    def _with_mask(self, obs: Any, mask: np.ndarray) -> Any:
        return with_mask(obs, mask.copy(), isinstance(self.own_observation_space, spaces.Dict))

    @cached_property
    def _infos(self) -> InfoReader:
        wanted = self._settings.mask_from_info and not has_mask(self.own_observation_space)
        wanted &= not isinstance(self.example, TensorCopies)  # which has no info
        size = mask_size(self.action_space)
        masks = InfoMasks(self.num_envs, size) if wanted and size and gives_mask(self.example) else None
        return InfoReader(masks, self._numbers, wanted)

    @cached_property
    def _backend(self) -> VectorBackend:
        infos, replayable = self._infos, not self._evaluation
        if isinstance(self.example, TensorCopies):
            return self.example
        if isinstance(self.example, VectorEnv):
            return VectorStepper(self.example, infos, replayable)
        if self._settings.subprocess:
            return SubprocessStepper(self._build, self.num_envs, self._first_seed, infos, replayable)
        return SerialStepper(self._copies, infos, replayable)


def _with_method_masks(factory: EnvFactory) -> gym.Env | VectorEnv:
    env = factory()
    return env if isinstance(env, TensorCopies) else with_method_masks(env)


def with_copies(example: Any, factory: Callable[[], Any], count: int) -> list[Any]:
    """`example`, and as many more from `factory` as make `count`."""
    envs = [example, *built_within_memory(factory, count - 1)]
    if len({id(env.unwrapped) for env in envs}) < len(envs):
        raise ConfigError("The environment function gave the same object twice. Have it build a new one each time.")
    return envs


def _attribute(env: gym.Env | VectorEnv, name: str) -> Any | None:
    if isinstance(env, gym.Env):
        return env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None
    if members := getattr(env.unwrapped, "env_fns", None):
        return _attribute(members[0](), name)
    return getattr(env.unwrapped, name, None)


def make_envs(cfg: Mapping[str, Any], evaluation: bool = False, env: Any = None) -> Envs:
    """The environments that `cfg.env` describes. The current task closes them when it ends.

    `env` takes the place of `cfg.env.id`: an id, a function that builds an environment, or a vector environment.
    """
    settings = EngineSettings.of(cfg)
    count = min(settings.eval.num_envs, settings.eval.episodes) if evaluation else settings.env.num_envs
    with naming_eval_env(settings, evaluation):
        factory = _evaluation_factory(settings, env, count) if evaluation else training_factory(settings, env, count)
        envs = Envs(factory, count, first_seed(settings, evaluation, count), settings.env, evaluation)
    envs.source = env
    task.defer(envs.close)
    check_distant_members(envs.example, evaluation)
    if not evaluation and task.has_role(Role.LEARNER):
        check_sizes(cfg, widths_of(envs.own_observation_space, envs.action_space))
        _say_what_is_lost(envs, settings)
        if env is None and isinstance(envs.example, gym.Env) and (hint := faster_versions(settings.env, envs.example)):
            log.info(hint)
    if not evaluation and envs.num_envs != count:
        raise ConfigError(
            f"env.num_envs is {count}, but the vector environment has {envs.num_envs}. "
            f"Set env.num_envs={envs.num_envs}."
        )
    return envs


@contextmanager
def naming_eval_env(settings: EngineSettings, evaluation: bool) -> Iterator[None]:
    """An error in building names `env.kwargs`, though evaluation's own may be at fault."""
    try:
        yield
    except ConfigError as error:
        if not (evaluation and settings.eval.env.kwargs):
            raise
        raise ConfigError(f"{error} This is evaluation's environment, which also has eval.env.kwargs.") from error


def _say_what_is_lost(envs: Envs, settings: EngineSettings) -> None:
    unmasked = mask_size(envs.action_space) is None and not has_mask(envs.own_observation_space)
    if settings.env.reads_mask_method and unmasked and offers_masks(envs.example):
        log.warning(f"{METHOD}() is not used: that needs Discrete or MultiDiscrete actions. Remove it, {TURN_OFF}.")
    if names := " and ".join(envs.normaliser_names):
        log.warning(
            f"{names} keeps running statistics outside the policy. Evaluation gets training's. A loaded agent cannot "
            "apply them itself, and an exported one lacks them: call agent.restore_statistics(env). policy.normalize "
            "has no such limit."
        )


def first_seed(settings: EngineSettings, evaluation: bool, count: int) -> int:
    """That of this process's first environment, if it has `count`."""
    router = task.router
    again = [f"restart {router.restarts}"] if router.restarts else []  # or it would repeat what it failed on
    return derive_seed(settings.seed, "evaluation" if evaluation else "training", *again) + router.index * count


def training_factory(settings: EngineSettings, given: Any, count: int) -> EnvFactory:
    return for_training(_factory(settings.env, given, count), settings.env.wrappers)


def _evaluation_factory(settings: EngineSettings, given: Any, count: int) -> EnvFactory:
    own, evaluated = settings.eval.env, settings.env.evaluated(settings.eval.env)
    if evaluated.type == "envpool":
        evaluated.kwargs = {k: v for k, v in evaluated.kwargs.items() if k in own.kwargs or k not in ENVPOOL_OPTIONS}
    if own.kwargs and isinstance(as_vector_if_batched(given), VectorEnv):
        raise ConfigError("An environment that is built already takes no arguments. Give a function that builds it.")
    if is_ale_vector(given):
        log.warning(
            "ALE's vector environment is built already, so evaluation measures the game's score only if it was given "
            "reward_clipping=False and episodic_life=False. Give a function that builds it, and Treadle sees to that."
        )
    return for_evaluation(_factory(evaluated, given, count), settings.env.wrappers, own)


def _factory(settings: EnvSettings, given: Any, count: int) -> EnvFactory:
    source = settings.id if given is None else given
    if source is None:
        raise ConfigError("env.id is not set, so there is no environment to build. Give a Gymnasium id.")
    if settings.type == "pettingzoo":
        raise ConfigError("env.type=pettingzoo has several agents, and this needs one. A script uses make_agent_envs.")
    if settings.type == "envpool":
        if not isinstance(source, str) or ":" in source:
            raise ConfigError(f"env.type=envpool takes one of EnvPool's own ids, and not {source}. Unset env.type.")
        return partial(Pool, source, count, settings.kwargs)
    if settings.type == "tensor":
        return partial(tensor_copies, source, settings.kwargs, count, choose_device(task.settings.run.device))
    if isinstance(source := as_vector_if_batched(source), VectorEnv):
        return lambda: source
    return env_factory(source, settings.kwargs, count)
