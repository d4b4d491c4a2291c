"""Action masks, in acting and in learning. The worked policies' outputs are their biases."""

import math
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from engine import ConfigError, TreadleError
from engine.data.batch import to_tensors
from policies import (
    A2CPolicy,
    ActionDistribution,
    APPOPolicy,
    Categorical,
    DQNPolicy,
    EpsilonGreedy,
    IMPALAPolicy,
    Joint,
    PGPolicy,
    PPOPolicy,
    SimpleQPolicy,
    predict_rows,
)
from tests.helpers import episode
from tests.policies.batches import THREE, VECTOR
from tests.policies.recipes import ACTOR_CRITICS, ALGORITHMS, Strict, brief, briefly_trained
from tests.policies.test_algorithms import set_line

MASKED = spaces.Dict(action_mask=spaces.MultiBinary(3))
LOGITS = [math.log(1), math.log(3), 50]  # without the last action, chances of 1/4 and 3/4
ENTROPY = -0.25 * math.log(0.25) - 0.75 * math.log(0.75)


def worked(policy_class, **cfg):
    return policy_class(MASKED, THREE, {"model": {"hidden_sizes": []}, **cfg})


def masks(*rows):
    return {"action_mask": np.int8(rows)}


def step(reward, end, now, then, **columns):
    return episode([reward], end, obs=masks(now), next_obs=masks(then), **columns)


def test_a_masked_action_has_no_part_in_any_figure_or_gradient():
    logits, mask = torch.tensor([LOGITS], requires_grad=True), torch.tensor([[True, True, False]])
    ours, even = (Categorical(each, THREE).masked(mask) for each in (logits, torch.tensor([[0.0, 0, -50]])))
    figures = torch.cat([ours.log_prob(torch.tensor([1])), ours.entropy(), even.kl(ours)])
    assert figures.tolist() == pytest.approx([math.log(0.75), ENTROPY, 0.5 * math.log(2) + 0.5 * math.log(2 / 3)])
    (gradient,) = torch.autograd.grad(figures.sum(), logits)
    assert (gradient.isfinite().all(), gradient[0, 2], ours.mode().item()) == (True, 0, 1)


@pytest.mark.parametrize(
    ("kind", "inputs", "exploration", "chances"),
    [
        (Categorical, [99, math.log(1), 99, math.log(3), 99], {}, [0, 0.25, 0, 0.75, 0]),
        (EpsilonGreedy, [99, 2, 99, 1, 99], {"epsilon": torch.tensor(0.4)}, [0, 0.8, 0, 0.2, 0]),
    ],
)
def test_samples_share_all_chance_among_the_allowed_actions(kind, inputs, exploration, chances):
    space, rows = spaces.Discrete(5, start=2), 50_000
    noise = torch.from_numpy(kind.noise(np.random.default_rng(0), rows, space))
    distribution = kind(torch.tensor([inputs] * rows).float(), space).masked(torch.tensor([chances] * rows) > 0)
    shares = distribution.sample(noise, **exploration).bincount(minlength=7)[2:] / rows
    assert (shares.tolist(), shares[::2].any()) == (pytest.approx(chances, abs=0.01), False)


def test_each_choice_of_a_multidiscrete_has_its_own_part_of_the_mask():
    inputs, mask = torch.tensor([[9.0, 0, 0, 0, *LOGITS]]), torch.tensor([[0, 1, 1, 0, 1, 1, 0]]).bool()
    joint = Joint(inputs, spaces.MultiDiscrete([2, 2, 3])).masked(mask)
    assert joint.mode().tolist() == [[1, 0, 1]]
    assert (joint.log_prob(joint.mode()).item(), joint.entropy().item()) == pytest.approx((math.log(0.75), ENTROPY))


@pytest.mark.parametrize(
    ("policy_class", "cfg", "then", "end", "bootstrap"),
    [
        (SimpleQPolicy, {}, [1, 1, 0], None, 5),
        (DQNPolicy, {"double": False, "dueling": False}, [1, 1, 0], None, 5),
        (DQNPolicy, {"dueling": False}, [1, 1, 0], None, 3),
        (DQNPolicy, {"dueling": False}, [1, 0, 0], "truncated", 5),
        (SimpleQPolicy, {}, [0, 0, 0], "terminated", 0),
        (DQNPolicy, {"dueling": False}, [0, 0, 0], "terminated", 0),
        (SimpleQPolicy, {}, [0, 0, 0], "truncated", 80),  # as if there were no mask
    ],
)
def test_q_targets_keep_to_the_next_observations_mask(policy_class, cfg, then, end, bootstrap):
    policy = worked(policy_class, **cfg)
    set_line(policy.model.body, [1, 2, 90])
    set_line(policy.target.body, [5, 3, 80])
    stats = policy.learn_on_batch(step(4, end, [1, 0, 1], then))
    assert (stats["priority"].tolist(), stats["next_value"] > 0) == ([4 + 0.5 * bootstrap - 1], True)


def test_dueling_takes_the_mean_over_the_allowed_actions():
    policy = worked(DQNPolicy)
    set_line(policy.model.body, [10, 1, 3, 8])
    values = policy.model(to_tensors(masks([1, 1, 0], [0, 0, 0])))
    assert values.tolist() == [[9, 11, 16], [7, 9, 14]]


@pytest.mark.parametrize(
    ("policy_class", "loss", "expected"),
    [
        (PGPolicy, "loss", math.log(4) * 2),
        (A2CPolicy, "policy_loss", math.log(4) * 2),
        (PPOPolicy, "policy_loss", -0.5 * 2),  # the ratio is 1/4 over 1/2
        (IMPALAPolicy, "policy_loss", math.log(4) * 0.5 * 2),  # and so is V-trace's
        (APPOPolicy, "policy_loss", -0.5 * 2),
    ],
)
def test_policy_gradients_use_the_masked_chances_of_now_and_of_then(policy_class, loss, expected):
    policy = worked(policy_class, **{"learn": {"mean_baseline": False}} if policy_class is PGPolicy else {})
    for network in [policy.model, *(target.network for target in policy.targets)]:
        set_line(network.actor, LOGITS)
    if policy_class is not PGPolicy:
        set_line(policy.model.critic, [0])
    rows = step(2, "terminated", [1, 1, 0], [0, 0, 0], behaviour=np.float32([[0, 0, 20]]))
    stats = policy.learn_on_batch(policy.postprocess_trajectory(rows))
    assert (stats[loss], stats["entropy"]) == pytest.approx((expected, ENTROPY))


@pytest.mark.parametrize("preset", [name for name in ALGORITHMS if name not in ("ddpg", "td3")])
def test_no_algorithm_takes_a_masked_action(preset):
    policy, task = briefly_trained(brief(preset), partial(Strict, VECTOR, spaces.Discrete(5, start=-2), masked=True))
    assert task.ctx.train_iter > 0
    assert all(weight.isfinite().all() for weight in policy.get_weights().values())


@pytest.mark.parametrize(("preset", "memory"), [*zip(ACTOR_CRITICS, ["lstm", "gru"] * 3, strict=False)])
def test_masks_memory_and_dicts_combine_and_the_learner_sees_what_the_actor_saw(preset, memory):
    cfg = brief(preset, f"policy.model.memory={memory}", "policy.model.memory_size=8", "policy.learn.learning_rate=0")
    observation_space = spaces.Dict(image=spaces.Box(0, 255, (8, 8), np.uint8), more=spaces.Tuple([VECTOR, THREE]))
    env, fragments = partial(Strict, observation_space, spaces.MultiDiscrete([3, 4]), masked=True), []
    policy, _ = briefly_trained(cfg, env, last=[lambda ctx: fragments.append(ctx.trajectories[:, 0])])
    rows = to_tensors(fragments[-1])
    rows["cut"] = torch.arange(10) == 9
    learned = predict_rows(policy, rows).distribution
    choices = rows.obs.action_mask[:, :3].sum(1) * rows.obs.action_mask[:, 3:].sum(1)
    torch.testing.assert_close(learned.entropy(), choices.log(), atol=1e-3, rtol=0)  # it starts all but uniform
    if preset not in ("a2c", "a3c"):  # which record no behaviour
        torch.testing.assert_close(learned.inputs, rows.behaviour, rtol=1e-3, atol=1e-7)


@pytest.mark.parametrize(
    ("mask_space", "action_space", "message"),
    [
        (spaces.MultiBinary(4), THREE, r"action_mask is MultiBinary\(4\), but Discrete\(3\) needs 3 entries"),
        (spaces.MultiBinary(2), spaces.MultiDiscrete([2, 3]), r"Make it MultiBinary\(5\)"),
        (spaces.Discrete(3), THREE, r"Make it MultiBinary\(3\)"),
        (spaces.MultiBinary(3), VECTOR, "a Box cannot be masked"),
    ],
)
def test_a_mask_that_cannot_fit_the_actions_is_refused(mask_space, action_space, message):
    with pytest.raises(ConfigError, match=message):
        PPOPolicy(spaces.Dict(action_mask=mask_space), action_space)


@pytest.mark.parametrize(
    ("action_space", "given", "message"),
    [
        (THREE, [[1, 0, 0], [0, 0, 0]], "action_mask of environment 1 allows no action"),
        (spaces.MultiDiscrete([2, 1]), [[1, 1, 0]], "allows no value for choice 1"),
        (THREE, [[1, 1]], "has 2 entries, but its space has 3"),
    ],
)
def test_a_mask_that_leaves_no_action_or_has_the_wrong_size_is_named(action_space, given, message):
    with pytest.raises(TreadleError, match=message):
        PPOPolicy(MASKED, action_space).compute_actions(masks(*given))


def test_a_users_distribution_that_would_ignore_the_mask_is_refused():
    class Mine(ActionDistribution):
        pass

    with pytest.raises(ConfigError, match="action_mask, which Mine would ignore"):
        PGPolicy.with_updates(action_distribution=Mine)(MASKED, THREE)


@pytest.mark.parametrize("in_info", [False, True])
def test_the_step_spent_on_a_reset_may_follow_a_mask_that_allows_nothing(in_info):
    class MaskInInfo(gym.Wrapper):
        observation_space = VECTOR

        def reset(self, **kwargs):
            obs, _ = self.env.reset(**kwargs)
            return obs.pop("observation"), obs

        def step(self, action):
            obs, *outcome, _ = self.env.step(action)
            return obs.pop("observation"), *outcome, obs

    def make():
        env = Strict(VECTOR, THREE, masked=True)
        return MaskInInfo(env) if in_info else env

    _, task = briefly_trained(brief("ppo"), partial(gym.vector.SyncVectorEnv, [make] * 2))
    assert task.ctx.env_episode > 2
