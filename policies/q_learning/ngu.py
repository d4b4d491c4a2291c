"""Never Give Up's agent (Badia 2020): R2D2 as a family of policies in one network, from greedy to curious.

Each episode is played by one member, whose rows carry its `gamma`, and the `bonus_scale` for the reward model's bonus.
"""

from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from engine.data.columns import Columns
from engine.envs.masks import MASK, has_mask
from engine.errors import ConfigError
from policies.core.built import BuiltPolicy
from policies.core.defaults import draw_action
from policies.core.hooks import reads_settings
from policies.core.unused import LAYER_KEYS, MEMORY_KEYS
from policies.networks.distributions import EpsilonGreedy
from policies.networks.encoders import PartsEncoder, encoder_and_sizes
from policies.networks.flattening import Encoder, FlatEncoder
from policies.networks.shared_trunk import Trunk
from policies.q_learning.networks import RecurrentQNetwork
from policies.q_learning.r2d2 import R2D2Policy, unscaled_q, weigh_steps
from policies.q_learning.settings import NGUSettings

_UNCHOSEN = -1


def family(cfg: Any) -> tuple[Tensor, Tensor]:
    """Each member's bonus weight and discount factor. The first is the one that is evaluated."""
    size, weight, lowest = cfg.family.size, cfg.family.bonus_weight, cfg.family.discount_factor
    steps = torch.arange(size, dtype=torch.float64)
    weights = weight * (10 * (2 * steps / max(size - 2, 1) - 1)).sigmoid()
    weights[0], weights[-1] = 0, weight
    shares = steps / (size - 1)
    return weights.float(), (1 - (1 - cfg.discount_factor) ** (1 - shares) * (1 - lowest) ** shares).float()


class FamilyNetwork(RecurrentQNetwork):
    """It observes which member it is, and its state remembers that through the episode."""

    bonus_weights: Tensor
    gammas: Tensor

    def __init__(self, observation_space: Space, action_space: Space, cfg: Any) -> None:
        members = spaces.Discrete(cfg.family.size)
        if cfg.model.has_own_encoder:  # which is written for the environment's observations
            seen, sizes = encoder_and_sizes(observation_space, cfg.model, action_space)
            encoder: Encoder = PartsEncoder({("member",): FlatEncoder(members), ("seen",): seen})
        else:
            encoder, sizes = encoder_and_sizes(spaces.Dict(seen=observation_space, member=members), cfg.model)
        super().__init__(Trunk(encoder, sizes, cfg.model), action_space, cfg.model, cfg.dueling)
        for name, values in zip(("bonus_weights", "gammas"), family(cfg), strict=True):
            self.register_buffer(name, values, persistent=False)

    def initial_state(self) -> Any:
        return Columns(memory=super().initial_state(), member=torch.tensor(_UNCHOSEN))

    def remember(self, encoded: Tensor, state: Any) -> tuple[Tensor, Any]:
        features, memory = super().remember(encoded, state["memory"])
        return features, Columns(memory=memory, member=state["member"])


@reads_settings(*LAYER_KEYS, *MEMORY_KEYS, "dueling")
def family_network(policy: BuiltPolicy[NGUSettings]) -> FamilyNetwork:
    return FamilyNetwork(policy.input_space, policy.action_space, policy.cfg)


class _WithMemberDraw(EpsilonGreedy):
    @staticmethod
    def noise(rng: np.random.Generator, rows: int, space: Any) -> np.ndarray:
        return rng.random((3, rows), np.float32)


def as_member(policy: BuiltPolicy[NGUSettings], obs: Any, member: Tensor) -> Columns:
    return Columns({MASK: obs[MASK]} if has_mask(policy.observation_space) else {}, seen=obs, member=member)


def act(policy: BuiltPolicy[NGUSettings], step: Columns) -> dict[str, Any]:
    kept = step.state["member"]
    fresh = (step.noise[2] * policy.cfg.family.size).long() if step.explore else kept * 0
    member = torch.where(kept == _UNCHOSEN, fresh, kept)
    encoded = policy.model.encode(as_member(policy, step.obs, member))
    features, state = policy.model.remember(encoded, Columns(step.state, member=member))
    return {**draw_action(policy.distribution(step.obs, policy.model(features)), step), "state": state}


def record_member(policy: BuiltPolicy[NGUSettings], step: Columns, sampled: Columns) -> dict[str, Tensor]:
    member, model = sampled.state["member"], policy.model
    gamma, bonus_scale = (table.index_select(0, member) for table in (model.gammas, model.bonus_weights))
    return {"member": member, "gamma": gamma, "bonus_scale": bonus_scale}


def condition(policy: BuiltPolicy[NGUSettings], batch: Columns) -> dict[str, Any]:
    if "bonus" not in batch:
        policy.compile_plan.warn("has no reward model, so all its members are greedy. Set reward_model.type=ngu")
    seen = {name: as_member(policy, batch[name], batch.member) for name in ("obs", "next_obs")}
    return {**seen, **weigh_steps(policy, batch)}


def members_q(policy: BuiltPolicy[NGUSettings], batch: Columns) -> Tensor | None:
    return unscaled_q(policy, Columns(batch, obs=as_member(policy, batch.obs, batch.member)))


def check_model(policy: BuiltPolicy[NGUSettings]) -> None:
    if not isinstance(policy.model, FamilyNetwork):
        raise ConfigError("NGUPolicy tells its built-in network which member it is. For your own network, use r2d2.")


NGUPolicy = R2D2Policy.with_updates(
    "NGUPolicy",
    settings=NGUSettings,
    make_model=family_network,
    action_distribution=_WithMemberDraw,
    before_loss_init=check_model,
    action_sampler_fn=act,
    extra_action_out_fn=record_member,
    prepare_batch_fn=condition,
    q_value_fn=members_q,
    compile=True,
)
