"""The `agents` group of a config: which policy each agent of a multi-agent environment follows."""

import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from pydantic import field_validator

from engine.config import documents
from engine.config.schema import setting
from engine.config.types import Settings
from engine.errors import ConfigError, did_you_mean


def _texts(given: Any) -> Any:
    return None if given is None else [str(each) for each in (given if isinstance(given, list | tuple) else [given])]


class AgentSettings(Settings):
    fixed_on_resume = ("agents.*",)

    mapping: Any = "shared"
    policies: dict[str, dict[str, Any]] = {}  # noqa: RUF012 (pydantic copies defaults)

    @field_validator("mapping")
    @classmethod
    def _known_mapping(cls, given: Any) -> Any:
        if given in ("shared", "separate"):
            return given
        if not (isinstance(given, Mapping) and given and all(map(_texts, given.values()))):
            raise ValueError("should be shared, separate, or {POLICY: [AGENT, ...]}, where * matches any text")
        for policy in map(str, given):
            if _as_key(policy) != policy:
                raise ValueError(f"cannot name a policy '{policy}'. Use another name, such as {_as_key(policy)}")
        return {str(policy): _texts(agents) for policy, agents in given.items()}

    def assign(self, spaces: Mapping[str, Any]) -> dict[str, tuple[str, ...]]:
        """Each policy's agents, given each agent's spaces."""
        chosen = {agent: self._policy_of(agent, spaces) for agent in spaces}
        teams = {policy: tuple(agent for agent in spaces if chosen[agent] == policy) for policy in chosen.values()}
        for policy, patterns in self.mapping.items() if isinstance(self.mapping, dict) else ():
            for pattern in patterns:
                if not any(_matches(agent, pattern) for agent in teams.get(policy, ())):
                    raise ConfigError(
                        f"agents.mapping.{policy}: '{pattern}' matches no agent that is still free."
                        f"{did_you_mean(pattern, spaces)} The agents are {', '.join(spaces)}."
                    )
        for policy, (first, *rest) in teams.items():
            for agent in rest:
                if spaces[agent] != spaces[first]:
                    raise ConfigError(
                        f"agents.mapping.{policy}: {first} has {tuple(spaces[first])} and {agent} has "
                        f"{tuple(spaces[agent])}, so they cannot share a policy. Give each its own."
                    )
        if name := min(self.policies.keys() - teams.keys(), default=None):
            hint = did_you_mean(name, teams)
            raise ConfigError(f"agents.policies: no policy is named '{name}'.{hint} There is: {', '.join(teams)}.")
        return teams

    def _policy_of(self, agent: str, spaces: Mapping[str, Any]) -> str:
        if self.mapping == "separate":
            return _named_after(agent, spaces)
        if self.mapping == "shared":
            alike = [other for other in spaces if spaces[other] == spaces[agent]]
            return "shared" if len(alike) == len(spaces) else _named_after(alike[0], spaces)
        for policy, patterns in self.mapping.items():
            if any(_matches(agent, pattern) for pattern in patterns):
                return policy
        raise ConfigError(f"agents.mapping gives {agent} no policy. Add it; the agents are {', '.join(spaces)}.")


def policy_settings(cfg: Mapping[str, Any], name: str | None) -> dict[str, Any]:
    """The `policy` group with this policy's own changes. Another algorithm starts from its own defaults."""
    usual, own = cfg.get("policy") or {}, (setting(cfg, "agents.policies", None) or {}).get(name) or {}
    if not isinstance(usual, Mapping) or own.get("type", usual.get("type")) == usual.get("type"):
        return documents.merge(usual, own) if own else usual
    return {**own, "collect": usual["collect"]} if "collect" in usual else dict(own)


def _matches(agent: str, pattern: str) -> bool:
    return agent == pattern or fnmatchcase(agent, pattern)


def _named_after(agent: str, agents: Iterable[str]) -> str:
    for other in agents:
        if other != agent and _as_key(other) == _as_key(agent):
            raise ConfigError(
                f"agents.mapping: the policies of {agent} and {other} would both be named {_as_key(agent)}. "
                "Name them yourself, as {POLICY: [AGENT, ...]}."
            )
    return _as_key(agent)


def _as_key(agent: str) -> str:
    """A policy's name is part of dotted keys and of weights' names, and must hide no method of a config's groups."""
    return re.sub(r"[./#]", "_", agent) + "_" * (agent in (*dir(dict), "kwargs"))
