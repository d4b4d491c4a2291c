"""The policies of a multi-agent run, as the one object that collectors, exchangers and checkpoints see."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

from torch import Tensor

from engine.config.agent_settings import AgentSettings, policy_settings
from engine.config.documents import to_easydict
from engine.config.schema import group
from engine.envs.multi_agent import AgentSpaces
from engine.envs.spaces import space_from_state, space_to_state
from engine.errors import ConfigError, TreadleError
from policies.core.agent_assignment import AgentAssignment
from policies.core.contract import Policy


class PolicyGroup(Mapping[str, Any]):
    """Policies by name, each of which is an ordinary one with a `seat`.

    Args:
        envs: What gives the agents' `spaces`, and says whether they are `turn_based`.
        cfg: A whole config. Its `agents` group says which policies there are.
        make_policy: A policy class, or a function that is called as one is. It also gets `seat` and the `options`.
    """

    checkpoint_name: ClassVar[str] = "policy"
    trains_on: ClassVar[str] = "fragments"  # which `for_policy` hands on, to be stored or joined as each needs

    def __init__(self, envs: Any, cfg: Mapping[str, Any], make_policy: Callable[..., Policy], **options: Any) -> None:
        self.spaces: Mapping[str, AgentSpaces] = envs.spaces
        self.turn_based: bool = envs.turn_based
        teams = group(cfg, "agents", AgentSettings).assign(self.spaces)
        self.seats = {
            name: AgentAssignment(name, agents, self.spaces, self.turn_based) for name, agents in teams.items()
        }
        self._cfg = cfg
        self._policies = {
            name: make_policy(*self.spaces[seat.agents[0]], policy_settings(cfg, name), seat=seat, **options)
            for name, seat in self.seats.items()
        }
        self.holds = list(self._policies.values())  # so that a checkpoint has each once
        self.tolerates_lag = all(each.tolerates_lag or each.trains_on == "replay" for each in self.holds)

    def config_of(self, name: str) -> Any:
        """The whole config as this policy's stages should see it, with its own settings under `policy`."""
        return to_easydict({**self._cfg, "policy": self[name].cfg.model_dump()})

    def __getitem__(self, name: str) -> Any:
        return self._policies[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._policies)

    def __len__(self) -> int:
        return len(self._policies)

    def exploration(self, env_step: int) -> dict[str, float]:
        """Each policy's, as `epsilon/POLICY`."""
        each = {name: policy.exploration(env_step) for name, policy in self.items()}
        return {f"{key}/{name}": value for name, values in each.items() for key, value in values.items()}

    def prepare(self) -> None:
        for policy in self.values():
            policy.prepare()

    def get_weights(self) -> dict[str, Tensor]:
        return {f"{name}/{key}": each for name, policy in self.items() for key, each in policy.get_weights().items()}

    def set_weights(self, weights: Mapping[str, Tensor]) -> None:
        by_policy: dict[str, dict[str, Tensor]] = {}
        for key, tensor in weights.items():
            name, _, own = key.partition("/")
            by_policy.setdefault(name, {})[own] = tensor
        if unknown := by_policy.keys() - self.keys():
            raise TreadleError(f"There are weights for '{min(unknown)}', but the policies are {', '.join(self)}.")
        for name, policy in self.items():
            policy.set_weights(by_policy.get(name, {}))

    def state_dict(self) -> dict[str, Any]:
        states = {name: policy.state_dict() for name, policy in self.items()}
        return {
            "agents": [(agent, *map(space_to_state, spaces)) for agent, spaces in self.spaces.items()],
            "turn_based": self.turn_based,
            "teams": self._teams(),
            "weights": {name: state.pop("weights") for name, state in states.items()},
            "policies": states,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.check_fits(state)
        for name, own in saved_policies(state).items():
            self[name].load_state_dict(own)

    def check_fits(self, state: Mapping[str, Any]) -> None:
        if state.get("teams") != self._teams():
            raise ConfigError(
                f"The policies' agents are now {self._teams()}, but they were saved with {state.get('teams')}. "
                "Put agents.mapping, env.id and env.kwargs back as they were."
            )

    def _teams(self) -> dict[str, list[str]]:
        return {name: list(seat.agents) for name, seat in self.seats.items()}


def saved_spaces(state: Mapping[str, Any]) -> dict[str, AgentSpaces]:
    """Each agent's, from a group's `state_dict`."""
    return {agent: AgentSpaces(*map(space_from_state, spaces)) for agent, *spaces in state["agents"]}


def saved_policies(state: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Each policy's `state_dict`, from a group's. Empty for the state of a single policy."""
    return {name: {**own, "weights": state["weights"][name]} for name, own in state.get("policies", {}).items()}
