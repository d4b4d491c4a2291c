"""A policy from a loss of your own: the policy gradient, with a penalty on large logits.

Run: python examples/custom_loss.py. From this folder, `treadle train pg policy.type=custom_loss:PenalisedPG` works too.
"""

import treadle
from engine import Columns, discounted_returns, trace_continues
from policies import BuiltPolicy, Loss, build_policy


def add_returns(policy, episode, other_agent_batches):
    return {"returns": discounted_returns(episode.reward, episode.discount, trace_continues(episode))}


def penalised_loss(policy: BuiltPolicy, batch: Columns) -> Loss:
    distribution = policy.distribution(batch.obs)
    advantage = batch.returns - batch.returns.mean()
    policy_loss = -(distribution.log_prob(batch.action) * advantage).mean()
    penalty = distribution.inputs.square().mean()
    return Loss(policy_loss + policy.coefs.penalty_weight * penalty, {"penalty": penalty})


PenalisedPG = build_policy(
    "PenalisedPG",
    trains_on="episodes",
    defaults={"learn": {"penalty_weight": 0.01}},  # a new setting, which can be scheduled like any other
    postprocess_fn=add_returns,
    loss_fn=penalised_loss,
    compile=True,  # the loss reads only the batch, the model and policy.coefs, so it is safe to trace
)


def main():
    schedule = "policy.learn.penalty_weight=[[0, 0.1], [100%, 0]]"
    result = treadle.train("pg", schedule, "run.env_steps=15_000", policy=PenalisedPG)
    print(f"Final return {result.eval_return:.2f}, saved in {result.run_dir}")


if __name__ == "__main__":
    main()
