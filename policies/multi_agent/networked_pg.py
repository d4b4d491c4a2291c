"""Policy gradients of private rewards, shared over a graph (the setting of Zhang 2018). `consensus_mixer` steps."""

from typing import Any

from torch import nn

from engine.errors import ConfigError, WiringError
from engine.seeding import seeded_weights
from policies.core.built import BuiltPolicy
from policies.core.defaults import policy_network
from policies.core.hooks import reads_settings
from policies.core.unused import LAYER_KEYS
from policies.multi_agent.settings import NetworkedPGSettings
from policies.on_policy.pg import PGPolicy


def check_seat(policy: BuiltPolicy[NetworkedPGSettings]) -> None:
    if policy.seat is None:
        raise ConfigError("NetworkedPGPolicy needs several agents. Set env.type=pettingzoo, and env.id to match.")


@reads_settings(*LAYER_KEYS)
def common_start(policy: BuiltPolicy[NetworkedPGSettings]) -> nn.Module:
    """The mean of networks that began apart would be no network in particular, with its weights shrunk."""
    with seeded_weights(policy.runtime.seed, "policy"):
        return policy_network(policy)


def refuse_own_step(policy: BuiltPolicy[NetworkedPGSettings], optimizer: Any, gradients: Any) -> None:
    raise WiringError("NetworkedPGPolicy takes no step alone. Use gradient_worker(policy), and consensus_mixer.")


NetworkedPGPolicy = PGPolicy.with_updates(
    "NetworkedPGPolicy",
    settings=NetworkedPGSettings,
    before_init=check_seat,
    make_model=common_start,
    apply_gradients_fn=refuse_own_step,
    recipe="local-gradients",
    stages={"consensus_mixer": "consensus_mixer"},
    compile=True,
)
