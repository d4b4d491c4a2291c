"""`make_agent_envs`: the PettingZoo environments of one collector or evaluator."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

from engine.config import imports
from engine.config.env_settings import EnvSettings
from engine.config.schema import EngineSettings
from engine.config.trust import ENVIRONMENTS, current_trust_policy
from engine.envs.arguments import call_with_arrays
from engine.envs.make import first_seed, naming_eval_env, with_copies
from engine.envs.masks import MASK
from engine.envs.multi_agent import AgentSpaces, MultiAgentEnv, Observer, ParallelGame, TurnBasedGame
from engine.envs.registries import registered_game
from engine.envs.restore import global_draws_undone
from engine.errors import ConfigError
from engine.extras import import_extra
from engine.notices import Notices, log
from engine.runner.task import task
from engine.seeding import derive_seed

_MAKERS = ("parallel_env", "env")
_KNOWN_GAMES = ("pettingzoo.", "mpe2.", "treadle.games.")  # whose makers a stranger's config may call


class AgentEnvs:
    """A group of multi-agent environments. `spaces` has each possible agent's, in the environment's order."""

    def __init__(self, factory: Callable[[], Any], count: int, seed: int, settings: EnvSettings, evaluation: bool):
        self.example = example = factory()
        self.num_envs, self.checkpoint_name = count, "eval_envs" if evaluation else "envs"
        self.turn_based = hasattr(type(example), "agent_iter")
        self.games: list[MultiAgentEnv] = []
        self.under_way = False
        self._factory, self._seed, self._evaluation = factory, seed, evaluation
        self._kind = TurnBasedGame if self.turn_based else ParallelGame
        own = {
            str(agent): AgentSpaces(example.observation_space(agent), example.action_space(agent))
            for agent in example.possible_agents
        }
        if len(own) < len(example.possible_agents):
            raise ConfigError(f"{example}'s possible_agents {example.possible_agents} need names that differ as text.")
        masked = self._gives_masks(own) and settings.mask_from_info
        notices = Notices() if settings.mask_from_info and not evaluation else None
        self._observers = {name: Observer(name, spaces, masked, notices) for name, spaces in own.items()}
        self.spaces = {name: observer.spaces for name, observer in self._observers.items()}

    def reset(self) -> None:
        """Start new episodes everywhere, with seeds that no earlier reset used."""
        for index, game in enumerate(self._built()):
            game.reset(self._seed + index)
        self._seed, self.under_way = derive_seed(self._seed, "reset"), True

    def state_dict(self) -> dict[str, Any]:
        saves_episodes = self.under_way and not self._evaluation
        return {"seed": self._seed, "episodes": [game.episode() for game in self.games if saves_episodes]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Play the saved episodes again. If that fails they are not `under_way`, and the next reset has fresh seeds."""
        self._seed, self.under_way = state["seed"], False
        if not state["episodes"]:
            return
        if (count := len(state["episodes"])) != self.num_envs:
            raise ConfigError(f"The run was saved with env.num_envs={count}, which cannot change. Set that.")
        problems = [game.replay(saved) for game, saved in zip(self._built(), state["episodes"], strict=True)]
        self.under_way = not any(problems)
        if not self.under_way:
            log.warning(
                f"An environment cannot go on from where it was saved: {next(filter(None, problems))}. All start new "
                "episodes, so this run will differ from one that never stopped."
            )

    def rng(self, purpose: str) -> np.random.Generator:
        """A generator that depends on the next reset's seed, and so needs no saving."""
        return np.random.default_rng(derive_seed(self._seed, purpose))

    def close(self) -> None:
        for env in [game.env for game in self.games] or [self.example]:
            env.close()

    def _built(self) -> list[MultiAgentEnv]:
        if not self.games:
            envs = with_copies(self.example, self._factory, self.num_envs)
            self.games = [self._kind(env, self._observers) for env in envs]
        return self.games

    def _gives_masks(self, spaces: Mapping[str, AgentSpaces]) -> bool:
        game = self._kind(self.example, {name: Observer(name, own) for name, own in spaces.items()})
        with global_draws_undone():
            game.reset(0)
        infos = self.example.infos.values() if self.turn_based else [turn.info for turn in game.turns.values()]
        return any(MASK in (info or {}) for info in infos)


def make_agent_envs(cfg: Mapping[str, Any], evaluation: bool = False, env: Any = None) -> AgentEnvs:
    """The PettingZoo environments that `cfg.env` describes. The current task closes them when it ends.

    `env` takes the place of `cfg.env.id`: a registered id, a module's name, `module:function`, or a function.
    """
    settings = EngineSettings.of(cfg)
    own = EnvSettings.check({**dict(settings.env), "type": "pettingzoo"}, "env")
    own = own.evaluated(settings.eval.env) if evaluation else own
    group = "eval.env" if evaluation and settings.eval.env.wrappers is not None else "env"
    count = min(settings.eval.num_envs, settings.eval.episodes) if evaluation else own.num_envs
    pettingzoo = import_extra("pettingzoo", "env.type=pettingzoo", "pettingzoo")
    source = own.id if env is None else env
    steps = [("env.id", partial(call_with_arrays, _maker(source, pettingzoo), **own.kwargs))]
    for index, wrapper in enumerate(own.wrappers):
        key = f"{group}.wrappers.{index}"
        if isinstance(wrapper.type, str) and ":" not in wrapper.type:
            raise ConfigError(f"{key}: Gymnasium's wrappers do not fit PettingZoo. Name one that does, as module:Name.")
        function = imports.resolve(wrapper.type, key) if isinstance(wrapper.type, str) else wrapper.type
        steps.append((key, partial(call_with_arrays, function, **wrapper.kwargs)))

    def build() -> Any:
        built: tuple[Any, ...] = ()
        for key, make in steps:
            try:
                built = (make(*built),)
            except Exception as error:
                raise ConfigError(f"{key}: cannot build '{source}': {error!r}. Check its kwargs.") from error
            if not isinstance(built[0], pettingzoo.ParallelEnv | pettingzoo.AECEnv):
                raise ConfigError(f"{key} gave {built[0]!r}, which is not a PettingZoo ParallelEnv or AECEnv.")
        if not getattr(built[0], "possible_agents", None):
            raise ConfigError(f"env.id: '{source}' has no possible_agents. List every agent that may ever join there.")
        return built[0]

    with naming_eval_env(settings, evaluation):
        envs = AgentEnvs(build, count, first_seed(settings, evaluation, count), own, evaluation)
    task.defer(envs.close)
    return envs


def _maker(source: Any, pettingzoo: ModuleType) -> Callable[..., Any]:
    if callable(source):
        return source
    if re.search(r"/|-v\d+$", str(source).rpartition(":")[2]):
        game = registered_game(pettingzoo, source)  # first, since it explains a PettingZoo that has no `make`
        return partial(pettingzoo.make, *game)
    name, _, attribute = str(source).partition(":")
    known = name.startswith(_KNOWN_GAMES) and attribute in ("", *_MAKERS)
    if attribute and not known:
        return imports.resolve(source, "env.id")
    if not all(part.isidentifier() for part in name.split(".")):
        raise ConfigError(f"env.id: with env.type=pettingzoo give a module, such as mpe2.simple_spread_v4, not {name}.")
    if name.startswith("mpe2."):
        import_extra("mpe2", f"env.id={source}", "pettingzoo")
    module = imports.import_module(name, "env.id")
    for maker in [attribute] if attribute else _MAKERS:
        if callable(found := getattr(module, maker, None)):
            if not known and (trust_policy := current_trust_policy()):
                trust_policy.before_call(found, f"{name}:{maker}", "env.id", ENVIRONMENTS)
            return found
    raise ConfigError(f"env.id: the module '{name}' has no {attribute or 'parallel_env() or env()'}. Add one.")
