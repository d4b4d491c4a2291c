import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from engine import ConfigError, TreadleError
from engine.data.batch import to_tensors
from engine.data.columns import Columns, concatenate
from middleware.collect.tasks import labelled
from policies import MAMLPolicy, PGPolicy, after_adapting
from policies.meta.linear_baseline import baseline_features, fitted
from policies.meta.maml import maml_loss
from tests.helpers import episode, joined

LINE = spaces.Box(-1, 1, (1,))


class Scalar(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(()))


def squared(policy, batch):
    return (policy.model.w - batch.reward).square().mean()


Quadratic = MAMLPolicy.with_updates("Quadratic", inner_loss_fn=squared, loss_fn=after_adapting(squared))


def quadratic(aims, rounds=2):
    """Each task's inner and outer loss is (w - aim)², and w is 0."""
    policy = Quadratic(LINE, LINE, {"learn": {"inner_learning_rate": 0.25}}, model=Scalar(), seed=0)
    rows = [
        labelled(Columns(reward=np.float32([aim])), n, step) for n, aim in enumerate(aims) for step in range(rounds)
    ]
    return policy, concatenate(rows)


@pytest.mark.parametrize("tasks", [1, 2, 3])
def test_the_meta_gradient_is_second_order_and_adapting_leaves_the_shared_weight(tasks):
    policy, batch = quadratic([1] * tasks)
    assert [policy.adapt(batch)["w"].item() for _ in range(tasks)] == [0.5] * tasks
    gradients, stats = policy.compute_gradients(batch)
    assert (stats["loss"], gradients["model"][0].item()) == pytest.approx((0.25, -0.5))  # first order gives -1
    assert policy.model.w.item() == 0


def test_each_task_starts_from_the_shared_weight_and_each_step_from_the_last():
    policy, batch = quadratic([1, -3])  # w' = aim / 2, and the slope is -aim / 2
    assert policy.compute_gradients(batch)[0]["model"][0].item() == pytest.approx((-0.5 + 1.5) / 2)
    policy, batch = quadratic([1], rounds=3)  # w'' = w / 4 + 3 / 4
    assert policy.adapt(batch, policy.adapt(batch))["w"].item() == 0.75
    assert policy.compute_gradients(batch)[0]["model"][0].item() == pytest.approx(2 * -0.25 / 4)


def played(policy, rng, params=None):
    obs = rng.standard_normal((12, 1)).astype(np.float32)
    action, _, extras = policy.compute_actions(obs, params=params)
    rows = joined(*(episode(rng.standard_normal(4), "truncated") for _ in range(3)))
    return Columns(rows, obs=obs, action=action, **extras)


def real_batch(policy, steps):
    rng, parts = np.random.default_rng(0), []
    for task in range(2):
        params = None
        for step in range(steps + 1):
            parts.append(labelled(played(policy, rng, params), task, step))
            params = policy.adapt(policy.postprocess_trajectory(parts[-1]), params)
    return policy.postprocess_trajectory(concatenate(parts))


@pytest.mark.parametrize(("space", "steps"), [(LINE, 1), (spaces.Discrete(3), 2)])
def test_the_meta_gradient_matches_finite_differences(space, steps):
    cfg = {"model": {"hidden_sizes": [3]}, "learn": {"inner_learning_rate": 0.5, "kl_weight": 0.3}}
    policy = MAMLPolicy(LINE, space, cfg, seed=0)
    batch, weights = to_tensors(real_batch(policy, steps)), list(policy.model.parameters())
    start = nn.utils.parameters_to_vector(weights).detach()
    start = start + 0.02 * torch.randn(start.shape, generator=torch.Generator().manual_seed(0))  # so the KL has a slope

    def loss_at(vector):
        nn.utils.vector_to_parameters(vector, weights)
        return maml_loss(policy, batch).value.item()

    differences = [(loss_at(start + step) - loss_at(start - step)) / 4e-3 for step in 2e-3 * torch.eye(len(start))]
    loss_at(start)
    found = torch.cat([gradient.ravel() for gradient in policy.compute_gradients(batch)[0]["model"]])
    assert found.tolist() == pytest.approx(differences, abs=3e-4)
    assert found.abs().max() > 0.03


def test_the_learner_adapts_to_the_very_weights_that_acted():
    """So every ratio is 1, and the surrogate is minus the mean of advantages that average 0."""
    policy = MAMLPolicy(LINE, LINE, {"learn": {"inner_learning_rate": 1}}, seed=0)
    stats = policy.learn_on_batch(real_batch(policy, 2))
    assert (stats["policy_loss"], stats["kl"]) == pytest.approx((0, 0), abs=1e-5)


def test_advantages_by_hand_with_a_baseline_for_each_round():
    cfg = {"discount_factor": 0.5, "learn": {"standardize_advantages": False}}
    policy = MAMLPolicy(LINE, spaces.Discrete(2), cfg, seed=0)

    def round_of(*rewards):
        rows = joined(*(episode(each, "terminated") for each in rewards))
        return Columns(rows, obs=0 * rows["obs"], behaviour=np.zeros((4, 2), np.float32))

    # The returns are [2, 2] and [6, 4], whose means at each time are [4, 3].
    rounds = [labelled(round_of([1, 2], [4, 4]), 0, 0), labelled(round_of([10, 0], [20, 0]), 0, 1)]
    rows = policy.postprocess_trajectory(concatenate([*rounds, labelled(round_of([0, 0], [2, 0]), 1, 0)]))
    assert rows.advantage.tolist() == pytest.approx([-2, -1, 2, 1, -5, 0, 5, 0, -1, 0, 1, 0], abs=1e-2)
    assert rows.log_prob.tolist() == pytest.approx([-np.log(2)] * 12)


def test_the_baseline_fits_squares_and_categories_and_leaves_images_out():
    space = spaces.Dict(x=LINE, kind=spaces.Discrete(2), view=spaces.Box(0, 255, (16, 16, 3), np.uint8))
    x, kind, ends = torch.linspace(-1, 1, 20), torch.arange(20) % 2, torch.ones(20, dtype=torch.bool)
    obs = {"x": x[:, None], "kind": kind, "view": torch.zeros(20, 16, 16, 3)}
    features = baseline_features(space, Columns(obs=obs, reward=x, terminated=ends, truncated=ends, cut=ends))
    assert features.shape == (20, 2 * 3 + 4)
    torch.testing.assert_close(fitted(features, 3 * x**2 - kind), 3 * x**2 - kind, atol=1e-3, rtol=0)


def test_a_list_of_weights_shares_the_rows_out():
    policy = MAMLPolicy(LINE, LINE, {"model": {"hidden_sizes": []}}, seed=0)
    params = [{"actor.layers.0.bias": torch.tensor([bias])} for bias in (1.0, 2.0)]
    action, _, extras = policy.compute_actions(np.zeros((5, 1), np.float32), explore=False, params=params)
    assert action.ravel().tolist() == extras["behaviour"][:, 0].tolist() == [1, 1, 2, 2, 2]
    with pytest.raises(TreadleError, match="2 sets of weights, for 1 observations"):
        policy.compute_actions(np.zeros((1, 1), np.float32), params=params)


def test_the_inner_kl_weight_adapts_and_can_come_back():
    policy = MAMLPolicy(LINE, LINE, seed=0)
    policy.end_training_pass({"kl": 0.1})
    assert policy.coefs.kl_weight.item() == pytest.approx(7.5e-4)
    for kl in [0] * 200 + [1]:
        policy.end_training_pass({"kl": kl})
    assert policy.coefs.kl_weight.item() == pytest.approx(1.5e-6)


def test_what_cannot_adapt_says_so():
    with pytest.raises(TreadleError, match="inner_loss_fn"):
        PGPolicy(LINE, LINE, seed=0).adapt({})
    with pytest.raises(TreadleError, match="scalar tensor"):
        MAMLPolicy.with_updates(inner_loss_fn=lambda policy, batch: batch.reward)(LINE, LINE).adapt({"reward": [1.0]})
    with pytest.raises(TreadleError, match="Collect them with TaskCollector"):
        MAMLPolicy(LINE, LINE, seed=0).postprocess_trajectory(episode([1], "terminated"))
    with pytest.raises(ConfigError, match="normalize.rewards"):
        MAMLPolicy(LINE, LINE, {"normalize": {"rewards": True}})
