"""SimpleQ with the switches of Rainbow (Hessel 2018): double Q-learning (van Hasselt 2016), a dueling head (Wang
2016), distributions of the return (Bellemare 2017) and noisy layers (Fortunato 2018).

N-step returns and prioritised replay come from the stages, through `reward`, `discount` and `weight`.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from engine.data.columns import Columns
from policies.core.built import BuiltPolicy
from policies.core.hooks import Loss, reads_settings
from policies.core.unused import LAYER_KEYS
from policies.losses.distributional import cross_entropy, projected_target
from policies.losses.weighting import weighted_mean
from policies.networks.distributions import EpsilonGreedy
from policies.networks.models import QNetwork
from policies.networks.noisy import draw_factors
from policies.q_learning.networks import DistributionalQNetwork
from policies.q_learning.settings import DQNSettings, SupportSettings
from policies.q_learning.simple_q import SimpleQPolicy, q_loss, q_table, q_values

_SETTLING_UPDATES = 1_000  # before these, targets owe more to the first weights than to the rewards
_SUPPORT_MARGIN = 1e-3  # of its width


@reads_settings(*LAYER_KEYS, "dueling", "distributional", "noisy")
def dqn_network(policy: BuiltPolicy[DQNSettings]) -> nn.Module:
    cfg = policy.cfg
    noise_scale = cfg.noise_scale if cfg.noisy else None
    shape = policy.input_space, policy.action_space, cfg.model, cfg.dueling, noise_scale
    network = QNetwork(*shape) if cfg.distributional is None else DistributionalQNetwork(*shape, cfg.distributional)
    if cfg.noisy:
        network.register_buffer("update_noise", torch.zeros(3, network.noise_size), persistent=False)
    return network


def redraw_noise(policy: BuiltPolicy[DQNSettings], rows: int) -> None:
    if policy.cfg.noisy:
        noise = policy.model.update_noise
        noise.copy_(torch.from_numpy(draw_factors(policy.rng, *noise.shape)))


def noises(policy: BuiltPolicy[DQNSettings]) -> Sequence[Tensor | None]:
    """Independent noise for the three passes of an update: at `obs`, to choose the next action, and to value it."""
    return policy.model.update_noise.split(1) if policy.cfg.noisy and policy.model.training else (None, None, None)


def next_action(
    policy: BuiltPolicy[DQNSettings], batch: Columns, target: EpsilonGreedy, noise: Tensor | None
) -> Tensor:
    return (q_values(policy, policy.model, batch.next_obs, noise) if policy.cfg.double else target).mode()


def dqn_loss(policy: BuiltPolicy[DQNSettings], batch: Columns) -> Loss:
    if policy.cfg.distributional is not None:
        return distributional_loss(policy, batch, policy.cfg.distributional)
    now, choosing, valuing = noises(policy)
    with torch.no_grad():
        target = q_values(policy, policy.target, batch.next_obs, valuing)
        next_value = target.value(next_action(policy, batch, target, choosing))
    return q_loss(policy, batch, next_value, now)


def distributional_loss(policy: BuiltPolicy[DQNSettings], batch: Columns, bounds: SupportSettings) -> Loss:
    now, choosing, valuing = noises(policy)
    model = policy.model
    with torch.no_grad():
        logits = policy.target.logits(batch.next_obs, valuing)
        target = q_table(policy, batch.next_obs, model.means(logits))
        best = next_action(policy, batch, target, choosing)
        probabilities, next_value = target.of_action(logits, best).softmax(1), target.value(best)
        wanted = projected_target(probabilities, model.support, batch.reward, batch.discount)
        returns, margin = batch.reward + batch.discount * next_value, _SUPPORT_MARGIN * (bounds.high - bounds.low)
        outside = (returns < bounds.low - margin) | (returns > bounds.high + margin)
    taken = target.of_action(model.logits(batch.obs, now), batch.action)
    losses = cross_entropy(taken, wanted)
    stats = {"q": model.means(taken).mean(), "next_value": next_value.mean(), "outside_support": outside.float().mean()}
    return Loss(weighted_mean(losses, batch), stats, priorities=losses)


def warn_of_narrow_support(policy: BuiltPolicy[DQNSettings], stats: Mapping[str, float]) -> None:
    bounds = policy.cfg.distributional
    if bounds and stats.get("outside_support") and policy.updates >= _SETTLING_UPDATES:
        policy.compile_plan.warn(
            f"meets returns outside its support, [{bounds.low:g}, {bounds.high:g}], and cannot tell those apart; "
            "train/outside_support is their share. Widen policy.distributional.low and .high"
        )


DQNPolicy = SimpleQPolicy.with_updates(
    "DQNPolicy",
    settings=DQNSettings,
    make_model=dqn_network,
    noise_fn=redraw_noise,
    loss_fn=dqn_loss,
    after_training_pass=warn_of_narrow_support,
    compile=True,
)
