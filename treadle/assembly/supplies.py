"""What Treadle hands to a recipe or a stage that names it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, cast

from engine import ConfigError, Dataset, Envs, ReplayBuffer, load_dataset
from engine.config.parts import Kind
from engine.envs.agents import AgentEnvs
from engine.envs.spaces import leaf_spaces
from policies import Policy, PolicyGroup
from treadle.config.typed import Config

_WHEN_THERE_IS_ONE = {
    "policies": "a run with several agents",
    "envs": "an algorithm that collects its own data",
    "eval_envs": "a config with env.id",
    "buffer_": "an algorithm that trains on replay, such as dqn or sac. With several agents, place it in for_policy",
    "dataset": "a config with data.source",
    "observation_space": "one policy. Place it among the stages in for_policy",
    "action_space": "one policy. Place it among the stages in for_policy",
}


@dataclass
class Supplies(Mapping[str, Any]):
    """By name. Replay and the dataset are made when they are first asked for."""

    makers: dict[str, Callable[[], object]] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Any:
        return self.makers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self.makers

    def __iter__(self) -> Iterator[str]:
        return iter(self.makers)

    def __len__(self) -> int:
        return len(self.makers)

    def plus(self, **things: object) -> "Supplies":
        given = {name: _constant(thing) for name, thing in things.items() if thing is not None}
        return Supplies({**self.makers, **given})

    def arguments(
        self, kind: Kind, function: Callable[..., object], kwargs: Mapping[str, object], key: str
    ) -> dict[str, object]:
        """The keywords to call a part with."""
        for name, parameter in kind.keywords(function, key).parameters.items():
            if name in _WHEN_THERE_IS_ONE and name not in self and parameter.default is parameter.empty:
                raise ConfigError(
                    f"{key} names `{name}`, which this run does not have. It needs {_WHEN_THERE_IS_ONE[name]}."
                )
        return kind.arguments(function, kwargs, key, self)


def supplies_for(
    cfg: Config,
    policy: Policy | PolicyGroup,
    source: Envs | AgentEnvs | Dataset | Policy,
    eval_envs: Envs | AgentEnvs | None = None,
) -> Supplies:
    """`source` gives the spaces. Among several agents, a policy stands in for its environments."""
    supplies = Supplies().plus(cfg=cfg, policy=policy, eval_envs=eval_envs)
    if isinstance(policy, PolicyGroup):
        return supplies.plus(policies=policy, envs=source)
    spaces = {name: getattr(policy, name) for name in ("observation_space", "action_space")}
    if isinstance(source, Dataset):
        return supplies.plus(dataset=source, **spaces)
    if "data" in cfg and cfg.data.source is not None:
        supplies.makers["dataset"] = cache(lambda: load_dataset(cfg.data, cast(Envs, source)))
    if policy.trains_on == "replay":
        supplies.makers["buffer_"] = cache(lambda: _replay(cfg, source))
    return supplies.plus(envs=source, **spaces)


def _replay(cfg: Config, envs: Any) -> ReplayBuffer:
    buffer_ = ReplayBuffer(cfg.replay.size)
    if getattr(envs, "device", None) is not None:
        buffer_.store_as({path: leaf.dtype for path, leaf in leaf_spaces(envs.observation_space)})
    return buffer_


def _constant(thing: object) -> Callable[[], object]:
    return lambda: thing
