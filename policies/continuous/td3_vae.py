"""TD3 in a learned latent space of hybrid actions (Li 2022). `latent_action_enhancer` trains that space."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from engine.data.columns import Columns
from engine.envs.spaces import leaf_spaces
from engine.errors import ConfigError, TreadleError
from policies.continuous import critics, ddpg
from policies.continuous.codec import ActionCodec, HybridActions
from policies.continuous.settings import TD3VAESettings
from policies.core.built import BuiltPolicy
from policies.core.hooks import Phase, reads_settings
from policies.networks.bounded import ActionScale, Deterministic, action_size
from policies.networks.critics import ActorAndCritics
from policies.networks.images import is_image
from policies.networks.outputs import has_range


def check_spaces(policy: BuiltPolicy[TD3VAESettings]) -> None:
    name, leaves = type(policy).__name__, [leaf for _, leaf in leaf_spaces(policy.action_space)]
    boxes = [leaf for leaf in leaves if isinstance(leaf, spaces.Box) and leaf.low.size and has_range(leaf).all()]
    if not boxes or len(boxes) != len(leaves) - 1 or not any(isinstance(leaf, spaces.Discrete) for leaf in leaves):
        raise ConfigError(
            f"{name} cannot act in {policy.action_space}. It needs a Tuple or Dict of one Discrete and one or more "
            "Boxes, each with a finite range. Use td3, dqn or ppo."
        )
    if any(is_image(leaf) for _, leaf in leaf_spaces(policy.observation_space)):
        raise ConfigError(f"{name}'s VAE predicts the change in each number observed, so it takes no images. Use ppo.")
    policy.action_scale = ActionScale(_latent_space(policy)).to(policy.device)


def _latent_space(policy: BuiltPolicy[TD3VAESettings]) -> spaces.Box:
    return spaces.Box(-1, 1, (policy.cfg.vae.embedding_size + policy.cfg.vae.latent_size,))


@reads_settings(*critics.NETWORK_KEYS)
def make_model(policy: BuiltPolicy[TD3VAESettings]) -> tuple[nn.Module, Any]:
    latent_space, actions, cfg = _latent_space(policy), HybridActions(policy.action_space), policy.cfg

    class Latent(Deterministic):
        def __init__(self, inputs: Tensor, space: Any) -> None:
            super().__init__(inputs, latent_space)

        @staticmethod
        def noise(rng: np.random.Generator, rows: int, space: Any) -> Any:
            choice, draws = rng.integers(actions.choices, size=rows), rng.random((rows, actions.size), np.float32)
            return Columns(Deterministic.noise(rng, rows, latent_space), choice=choice, parameters=2 * draws - 1)

    model = ActorAndCritics(policy.input_space, latent_space, cfg.model, action_size(latent_space), cfg.critic_count)
    return model, Latent


def add_codec(policy: BuiltPolicy[TD3VAESettings]) -> None:
    """It lives in the model, so that it is saved and sent with its weights."""
    policy.model.codec = ActionCodec(policy.observation_space, policy.action_space, policy.cfg.vae).to(policy.device)


def actor_loss(policy: BuiltPolicy[TD3VAESettings], batch: Columns) -> Tensor:
    """Q is flat around a choice's embedding, so nothing else would lead the actor away from a bad choice."""
    vae, distribution = policy.cfg.vae, policy.distribution(batch.obs)
    distance = distribution.inputs[:, : vae.embedding_size].square().mean()
    return vae.centring_weight * distance - policy.model.critics[0](batch.obs, distribution.mode()).mean()


def phases(policy: BuiltPolicy[TD3VAESettings]) -> list[Phase]:
    codec, (critic, actor) = set(policy.model.codec.parameters()), ddpg.phases(policy)
    return [critic, replace(actor, loss_fn=actor_loss, parameters=[p for p in actor.parameters if p not in codec])]


def act(policy: BuiltPolicy[TD3VAESettings], step: Columns) -> dict[str, Tensor]:
    """A random action is even over the real ones, whatever the decoder makes of them: the VAE learns from those."""
    sampled, codec = ddpg.act(policy, step), policy.model.codec
    choice, parameters = codec.decode(step.obs, sampled["action"])
    if step.explore:
        at_random = step.noise["chance"] < step.exploration["epsilon"]
        choice = torch.where(at_random[:, 0], step.noise["choice"], choice)
        parameters = torch.where(at_random, step.noise["parameters"], parameters)
    return {**sampled, "latent": sampled["action"], "action": codec.actions.join(choice, parameters)}


def latent_as_action(policy: BuiltPolicy[TD3VAESettings], batch: Columns) -> dict[str, Tensor]:
    if "fresh_latent" not in batch:
        raise TreadleError(
            f"{type(policy).__name__}'s latent actions mean nothing until its VAE is trained. "
            "Put latent_action_enhancer(cfg, buffer_, policy) before the trainer."
        )
    return {"action": batch.fresh_latent}


TD3VAEPolicy = ddpg.TD3Policy.with_updates(
    "TD3VAEPolicy",
    settings=TD3VAESettings,
    stages={"latent_action_enhancer": {"type": "latent_action_enhancer", "before": "trainer"}},
    validate_spaces=check_spaces,
    make_model=make_model,
    before_loss_init=add_codec,
    optimizer_fn=phases,
    action_sampler_fn=act,
    extra_action_out_fn=lambda policy, step, sampled: {"latent": sampled.latent},
    prepare_batch_fn=latent_as_action,
    q_value_fn=None,  # its critics take latent actions, whose meaning has moved since they were stored
    compile=True,
)
