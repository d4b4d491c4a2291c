"""NGU's family of policies."""

import math
from functools import partial

import numpy as np
import pytest
import torch

from engine.data.batch import to_arrays
from middleware.collect.rollout import initial_memory
from policies import NGUPolicy
from policies.q_learning.ngu import family
from policies.q_learning.settings import NGUSettings
from tests.policies.batches import THREE, VECTOR, observations
from tests.policies.recipes import Strict, brief, briefly_trained

SMALL = "policy.sequence.length=4", "policy.sequence.burn_in=1", "policy.learn.warmup_steps=0", "policy.nstep=1"
SMALL += "policy.learn.batch_size=16", "policy.learn.updates_per_step=0.05"


def test_the_members_run_from_greedy_and_patient_to_curious_and_hasty():
    cfg = NGUSettings.check({"discount_factor": 0.999, "family": {"size": 4, "bonus_weight": 2, "discount_factor": 0}})
    weights, gammas = family(cfg)
    assert weights.tolist() == pytest.approx([0, 1, 2 / (1 + math.exp(-10)), 2])
    assert gammas.tolist() == pytest.approx([0.999, 0.99, 0.9, 0])


def ten(batch):
    return np.full(len(batch["reward"]), 10.0)


@pytest.mark.parametrize("compiles_acting", [False, True])
def test_an_episode_keeps_its_member_whose_weight_and_discount_reach_the_loss(compiles_acting):
    seen, env = [], partial(Strict, VECTOR, THREE, masked=True)
    last = [lambda ctx: seen.append((to_arrays(ctx.trajectories), ctx.train_data))]
    policy, _ = briefly_trained(brief("ngu", *SMALL, reward_model=ten), env, 3, compiles_acting, last)
    fragment, batch = seen[-1][0], to_arrays(seen[-1][1])
    changed, ended = np.diff(fragment.member, axis=0) != 0, (fragment.terminated | fragment.truncated)[:-1]
    assert (changed[ended].any(), changed[~ended].any(), policy.compile_plan.compiles_acting) == (
        True,
        False,
        compiles_acting,
    )
    weights, gammas = (table.numpy()[batch.member[batch.valid]] for table in family(policy.cfg))
    assert (batch.reward - batch.env_reward)[batch.valid] == pytest.approx(10 * weights, abs=1e-5)
    assert batch.discount[batch.valid] == pytest.approx(gammas * ~batch.terminated[batch.valid])
    assert len(set(weights)) > 1


def test_evaluation_plays_the_member_with_no_bonus_and_the_network_tells_members_apart():
    policy, obs = NGUPolicy(VECTOR, THREE, seed=0), observations(VECTOR, 50)
    state = initial_memory(policy, THREE, 50)["state"]
    _, greedy, extras = policy.compute_actions(obs, state, explore=False)
    assert not extras["bonus_scale"].any()
    state["member"][:] = 5
    curious = policy.compute_actions(obs, state, explore=False)[1]
    with pytest.raises(AssertionError):
        torch.testing.assert_close(greedy["memory"], curious["memory"])
