"""Checking a multi-agent config, as one single-agent config for each policy that has settings of its own."""

from collections.abc import Callable, Mapping
from typing import Any

from engine.config import documents
from engine.config.agent_settings import AgentSettings, policy_settings
from engine.config.schema import group, setting
from engine.errors import ConfigError

_OF_THE_COLLECTOR = ("collect", "epsilon_ladder")


def has_agents(cfg: Mapping[str, Any]) -> bool:
    return setting(cfg, "env.type", None) == "pettingzoo"


def checked_with_agents(
    settings: Mapping[str, Any], check: Callable[[Mapping[str, Any]], dict[str, Any]], trains_on: Callable[[Any], str]
) -> dict[str, Any]:
    """`check` resolves a single-agent config, and `trains_on` says what its policy trains on."""
    agents = documents.plain(group(settings, "agents", AgentSettings).model_dump())
    for name, own in agents["policies"].items():
        if key := min(own.keys() & _OF_THE_COLLECTOR, default=None):
            raise ConfigError(f"agents.policies.{name}.{key}: all policies collect together. Set policy.{key}.")
    whole = {**settings, "agents": agents}
    for name in ("data", "her"):
        if settings.get(name) is not None:
            raise ConfigError(f"{name} does not work with env.type=pettingzoo: it describes one agent. Unset it.")
    variants = {name: {**whole, "policy": policy_settings(whole, name)} for name in (None, *agents["policies"])}
    kinds = {name: _naming(name, trains_on, each) for name, each in variants.items()}
    if offline := [name for name in agents["policies"] if kinds[name] == "dataset" != kinds[None]]:
        raise ConfigError(
            f"agents.policies.{offline[0]}.type learns from one agent's recorded data. Use one that collects."
        )
    replays = {name: kind == "replay" for name, kind in kinds.items()}
    checked = {}
    for name, each in variants.items():
        is_anothers = any(replays.values()) and not replays[name]
        checked[name] = _naming(name, check, {**each, "replay": None} if is_anothers else each)
        _naming(name, _check_collects_steps, checked[name])
    replay = next(({key: checked[name][key] for key in ("replay", "her")} for name in variants if replays[name]), {})
    return {**checked[None], **replay, "agents": agents}


def _check_collects_steps(cfg: Mapping[str, Any]) -> None:
    if "data" in cfg:
        learner = "The reward model" if "collect" in cfg["policy"] else cfg["policy"]["type"]
        raise ConfigError(f"{learner} learns from one agent's recorded data, so not with env.type=pettingzoo.")
    if setting(cfg, "policy.learn.inner_steps", None):
        raise ConfigError(f"{cfg['policy']['type']} adapts one agent to tasks, so not with env.type=pettingzoo.")
    if setting(cfg, "policy.collect.episodes", None):
        raise ConfigError("policy.collect.episodes does not work with env.type=pettingzoo. Set steps_per_env there.")


def _naming(name: str | None, function: Callable[[Any], Any], cfg: Mapping[str, Any]) -> Any:
    try:
        return function(cfg)
    except ConfigError as error:
        raise error if name is None else ConfigError(f"In agents.policies.{name}: {error}") from None
