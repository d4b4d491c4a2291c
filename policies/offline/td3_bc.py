"""TD3+BC (Fujimoto 2021): TD3 on a dataset, whose actor also pays for its distance from the recorded action."""

from torch import Tensor

from engine import Columns
from policies import BuiltPolicy, Loss, Phase, TD3BCSettings, TD3Policy, actor_phase, refuse_unused

TD3BC = BuiltPolicy[TD3BCSettings]


def actor_loss(policy: TD3BC, batch: Columns) -> Loss:
    """The value is divided by its own size, so that one weight suits rewards of any scale."""
    action = policy.distribution(batch.obs).mode()
    value = policy.model.critics[0](batch.obs, action)
    weight = policy.coefs.alpha / value.detach().abs().mean().clamp(min=1e-8)
    distance = (action - policy.action_scale.to_unit(batch.action)).square().mean()
    return Loss(distance - weight * value.mean(), {"distance": distance})


def phases(policy: TD3BC) -> list[Phase]:
    critic, actor = TD3Policy.hooks.optimizer_fn(policy)
    return [critic, actor_phase(policy, actor_loss, every=actor.every)]


def add_target(policy: TD3BC) -> None:
    policy.add_target()
    if not policy.cfg.learn.target_noise:
        refuse_unused(policy, ["learn.target_noise_clip"], "adds no noise to its target (policy.learn.target_noise)")


def act(policy: TD3BC, step: Columns) -> dict[str, Tensor]:
    """It never explores."""
    return {"action": policy.action_scale.to_env(policy.distribution(step.obs).mode())}


TD3BCPolicy = TD3Policy.with_updates(
    "TD3BCPolicy",
    trains_on="dataset",
    settings=TD3BCSettings,
    optimizer_fn=phases,
    after_init=add_target,
    exploration_fn=None,
    initial_state_fn=None,
    action_sampler_fn=act,
    compile=True,
)
