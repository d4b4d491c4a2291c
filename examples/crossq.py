"""CrossQ (Bhatt 2024) from the building blocks: SAC with no target network, whose critics are batch-normalised.

Run: python examples/crossq.py. From this folder, `treadle train sac-pendulum policy.type=crossq:CrossQ` works too.
"""

from dataclasses import replace

import torch

import treadle
from engine import Columns, Count, map_columns
from policies import (
    BuiltPolicy,
    LearnedCoefficient,
    Loss,
    OptimizerSettings,
    Phase,
    SACPolicy,
    SACSettings,
    bellman_loss,
    critic_phase,
    scale_actions,
)

TEMPERATURE = LearnedCoefficient("temperature")


class CrossQSettings(SACSettings):
    class Learn(SACSettings.Learn):
        actor_period: Count = 3

    model: SACSettings.Model = SACSettings.Model(norm="batch")
    learn: Learn = Learn(learning_rate=1e-3, optimizer=OptimizerSettings(betas=(0.5, 0.999)))


def critic_loss(policy: BuiltPolicy[CrossQSettings], batch: Columns) -> Loss:
    """Each critic sees both steps in one batch, so that the same statistics normalise its value and its target."""
    with torch.no_grad():
        policy.model.actor.eval()  # the next action is the one that it would take while acting
        next_action, log_prob = policy.distribution(batch.next_obs).sample_with_log_prob(batch.next_normal)
        policy.model.actor.train(policy.model.training)
    obs = map_columns(lambda now, then: torch.cat([now, then]), batch.obs, batch.next_obs)
    action = torch.cat([policy.action_scale.to_unit(batch.action), next_action])
    values, next_values = zip(*(critic(obs, action).chunk(2) for critic in policy.model.critics), strict=True)
    next_value = torch.stack(next_values).amin(0)
    if policy.cfg.backup_entropy:
        next_value = next_value - TEMPERATURE.value(policy) * log_prob
    return bellman_loss(batch, values, next_value)  # which stops the target's gradient


def phases(policy: BuiltPolicy[CrossQSettings]) -> list[Phase]:
    """The actor and the temperature learn as in SAC, but less often."""
    _, *delayed = SACPolicy.hooks.optimizer_fn(policy)
    period = policy.cfg.learn.actor_period
    return [critic_phase(policy, critic_loss), *(replace(phase, every=period) for phase in delayed)]


CrossQ = SACPolicy.with_updates(
    "CrossQ",
    settings=CrossQSettings,
    validate_spaces=scale_actions,  # continuous actions only
    optimizer_fn=phases,
    after_init=None,  # which is where SAC adds its target network
    compile=True,
)


def main() -> None:
    result = treadle.train("sac-pendulum", policy=CrossQ)
    print(f"Final return {result.eval_return:.2f}, saved in {result.run_dir}")


if __name__ == "__main__":
    main()
