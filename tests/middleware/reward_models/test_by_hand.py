"""Each model's maths on hand-worked numbers. RND's is with the estimator's."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces

from engine import ConfigError, make_batch
from engine.data.batch import to_arrays, to_tensors
from engine.data.columns import Columns, stack
from middleware import make_reward_model
from middleware.reward_models.distances import nearest_earlier
from middleware.reward_models.gail import discriminator_loss
from middleware.reward_models.guided_cost import likelihood_loss
from middleware.reward_models.inputs import ActionFeatures
from middleware.reward_models.ngu import episodic_bonus
from middleware.reward_models.pwil import transport_cost
from middleware.reward_models.rankings import ranking_loss
from policies import PPOPolicy
from tests.recordings import saved
from treadle import load_config

LINE, TWO = spaces.Box(-99, 99, (1,)), spaces.Discrete(2)
LN2, LN3 = math.log(2), math.log(3)


def model(kind, expert=None, action_space=TWO, **settings):
    """`expert` is the observations of the demonstrations, or all their arrays."""
    data = {}
    if expert is not None:
        arrays = expert if isinstance(expert, dict) else {"observations": expert}
        obs = np.float32(arrays["observations"])[:, None]
        usual = {"actions": np.zeros(len(obs)), "terminals": np.arange(len(obs)) == len(obs) - 1}
        data["data"] = saved({**usual, **arrays, "observations": obs, "next_observations": obs})
    cfg = load_config("ppo", reward_model={"type": kind, **settings}, **data)
    return make_reward_model(cfg, SimpleNamespace(observation_space=LINE, action_space=action_space))


def steps(places, actions=None, ends=()):
    """Rows that lead to these places from these same places."""
    obs, count = np.float32(places)[:, None], len(places)
    flags = {"terminated": np.isin(np.arange(count), ends), "truncated": np.zeros(count, bool)}
    action = np.zeros(count, np.int64) if actions is None else np.array(actions)
    return Columns(flags, obs=obs, next_obs=obs, action=action, valid=np.ones(count, bool), reward=0 * obs[:, 0])


def side_by_side(*streams):
    return make_batch({name: np.swapaxes(column, 0, 1) for name, column in stack(streams).items()})


@torch.no_grad()
def set_line(network, *weights, bias=0):
    network.layers[0].weight.copy_(torch.tensor([weights]))
    network.layers[0].bias.fill_(bias)


def test_actions_are_seen_as_the_environment_got_them():
    space = spaces.Dict(arm=spaces.Box(0, 2, (2,)), tool=spaces.Discrete(3, start=1))
    assert ActionFeatures(space)(np.float32([[-5, 1.5, 2]])).tolist() == [[0, 1.5, 0, 1, 0]]


def test_icm_pays_half_the_squared_surprise():
    icm = model("icm", hidden_sizes=[], features=1)
    set_line(icm.networks.inverse.embed, 2)
    set_line(icm.networks.dynamics, 1, 0, 3)  # the features stay, and action 1 adds 3
    rows = Columns(steps([1, 1], [0, 1]), next_obs=np.float32([[2], [2]]))
    assert icm.estimate(make_batch(rows)).tolist() == pytest.approx([0.5 * 2**2, 0.5 * 1**2])
    with torch.no_grad():
        for parameter in icm.networks.inverse.head.parameters():
            parameter.zero_()
    assert icm.update(make_batch(rows))["loss"] == pytest.approx(0.8 * LN2 + 0.2 * 1.25)


@pytest.mark.parametrize("weight", [0.1, 0.9])
def test_icms_forward_weight_is_that_models_share_of_the_features_gradient(weight):
    icm = model("icm", hidden_sizes=[], features=1, forward_weight=weight)
    set_line(embed := icm.networks.inverse.embed, 2)
    set_line(icm.networks.dynamics, 1, 0, 0)
    icm.networks.inverse.head.layers[0].weight.data = torch.tensor([[0.0, 0], [-2, 1]])
    icm.networks.inverse.head.layers[0].bias.data.zero_()
    loss = icm.compute_loss(to_tensors(Columns(steps([1], [1]), next_obs=np.float32([[2]]))))
    # The features are 2 and 4, so both logits are 0. A bias moves the right one by -2 + 1, and the loss by a half.
    # It moves the prediction, which is 2 short, but not the target: that would cancel.
    (gradient,) = torch.autograd.grad(loss, embed.layers[0].bias)
    assert gradient.item() == pytest.approx((1 - weight) * 0.5 + weight * -2)


@pytest.mark.parametrize(
    ("distances", "bonus"), [([], 0), ([0], 1 / 1.001), ([0] * 4, 1 / 2.001), ([2 * (0.008 + 99e-4)], 1 / 0.101)]
)
def test_ngus_episodic_term(distances, bonus):
    assert episodic_bonus(np.array(distances), usual=2) == pytest.approx(bonus)


def test_ngus_memory_is_one_episode_of_one_environment_and_lasts_across_fragments():
    ngu = model("ngu", hidden_sizes=[], features=1)
    ngu._inputs.moments.merge = lambda more: None  # or the scale would move between the fragments
    first = ngu.observe(side_by_side(steps([1, 1]), steps([1, 1], ends=[1])))["episodic_bonus"]
    second = ngu.observe(side_by_side(steps([1, 4]), steps([1, 1])))["episodic_bonus"]
    assert pytest.approx(np.array([[0, 1, 0.707], [0, 1, 0]]), abs=0.002) == np.concatenate([first, second[:1]]).T
    assert second[1, 0] > 10


def test_ngus_lifelong_term_multiplies_by_one_to_five():
    ngu = model("ngu", hidden_sizes=[], features=1)
    set_line(ngu.networks.fixed, 0)
    set_line(ngu.networks.predictor, 1)
    ngu._errors.update(np.array([0.0, 4]))  # mean 2, deviation 2
    batch = make_batch(Columns(steps([0, 2, 5]), episodic_bonus=np.float32([3, 3, 3])))
    assert ngu.estimate(batch).tolist() == pytest.approx([3, 6, 15])


def test_gail_by_hand():
    expert, own = torch.tensor([LN3]), torch.tensor([0.0])
    assert discriminator_loss(expert, own, 0).item() == pytest.approx(-math.log(0.75) + LN2)
    entropies = (-0.75 * math.log(0.75) - 0.25 * math.log(0.25)) + LN2
    assert (discriminator_loss(expert, own, 0) - discriminator_loss(expert, own, 2)).item() == pytest.approx(entropies)
    gail = model("gail", [9, 13], hidden_sizes=[], actions=False, absorbing=False)
    gail.prepare()
    set_line(gail.networks.discriminator, LN3)
    # The policy's rows are on the demonstrations' scale: 11 is their mean, and 13 one deviation up.
    assert gail.estimate(make_batch(steps([11, 13]))).tolist() == pytest.approx([LN2, -math.log(0.25)])


def test_gails_gradient_penalty_is_the_squared_slope_of_the_logit():
    def loss(penalty):
        gail = model("gail", [11], hidden_sizes=[], gradient_penalty=penalty)
        gail.prepare()
        set_line(gail.networks.discriminator, 3, 0, 4)
        return gail.update(make_batch(steps([11, 13, 9])))["loss"]

    assert loss(0.1) - loss(0) == pytest.approx(0.1 * (3**2 + 4**2), rel=1e-5)


def test_red_pays_the_median_expert_row_nine_tenths_and_never_learns_from_the_policy():
    places = np.linspace(-1, 1, 21)
    red, far = model("red", places, updates=50), make_batch(steps([5]))
    assert red.estimate(make_batch(steps(places))).median().item() == pytest.approx(0.9)
    before = red.estimate(far).item()
    red.update(far)
    assert red.estimate(far).item() == before < 0.01


def test_pwil_moves_mass_from_the_nearest_rows_that_still_have_some():
    mass, distances = torch.full((1, 4), 0.25), torch.tensor([[3.0, 1, 2, 9]])
    costs = [transport_cost(distances, mass, torch.tensor([0.4])).item() for _ in range(3)]
    assert costs == pytest.approx([0.25 * 1 + 0.15 * 2, 0.1 * 2 + 0.25 * 3 + 0.05 * 9, 0.4 * 9])


def test_pwil_gives_each_episode_the_whole_mass_again():
    pwil = model("pwil", [-1, 1], actions=False, horizon=2)
    first = pwil.observe(side_by_side(steps([1]), steps([0.9])))["pwil_reward"]
    second = pwil.observe(side_by_side(steps([1, 1], ends=[0]), steps([-1, 0], ends=[0])))["pwil_reward"]
    distances = np.array([[0, 2, 0], [0.1, 0, 1]])
    assert pytest.approx(5 * np.exp(-5 * distances), rel=1e-4) == np.concatenate([first, second]).T


def test_pwil_takes_no_mass_for_an_invalid_row_and_starts_afresh_after_a_restart():
    pwil = model("pwil", [-1, 1], actions=False, horizon=2)
    skipping = Columns(steps([1, 1]), valid=np.array([False, True]))
    assert pwil.observe(side_by_side(skipping, skipping))["pwil_reward"].tolist() == [[0, 0], [5, 5]]
    again = [Columns(steps([1]), restarted=np.array([restarted])) for restarted in (False, True)]
    assert pwil.observe(side_by_side(*again))["pwil_reward"][0] == pytest.approx([5 * math.exp(-10), 5])


def test_a_rows_neighbours_are_earlier_rows_within_reach():
    rows = torch.tensor([[0.0], [9], [1], [0.1]])
    assert nearest_earlier(rows, 1, 2, reach=2).tolist() == [[0, -1], [0, 1], [2, 1]]
    assert nearest_earlier(rows[:2], 0, 3, reach=9).tolist() == [[-1, -1, -1], [0, -1, -1]]


def test_pdeil_with_continuous_actions():
    expert = {"observations": [-1, -1, 1, 1], "actions": np.float32([[-1], [1], [-1], [1]])}
    pdeil = model("pdeil", expert, LINE, ridge=1e-9)
    pdeil.observe(side_by_side(steps([1, 3], [[0.0], [0.0]])))
    # The expert's states and actions are N(0, 1), and the policy's states N(2, 1).
    peak = 1 / math.sqrt(2 * math.pi)
    expected = [peak, peak * math.exp(-0.5), peak / (0.5 + 0.5 * math.exp(-2))]
    assert pdeil.estimate(make_batch(steps([1, 1, 0], [[0.0], [1], [0]]))).tolist() == pytest.approx(expected, rel=1e-4)


def test_pdeil_reads_each_rows_own_action_from_its_classifier():
    pdeil = model("pdeil", {"observations": [-1, 1], "actions": [0, 1]}, clone_updates=60)
    rewards = pdeil.estimate(make_batch(steps([1, 1, -1, -1], [1, 0, 1, 0])))
    assert rewards.tolist() == pytest.approx([1, 0, 0, 1], abs=0.02)


def test_the_ranking_loss():
    """The second segment leads by ln 3, so it wins three times in four."""
    rewards, real = torch.tensor([[[1.0, 1, 50]], [[2, LN3, 0]]]), torch.tensor([[[1, 1, 0]]] * 2)

    def loss(preference, penalty=0):
        return ranking_loss(rewards, real, torch.tensor([preference]), penalty).item()

    assert [loss(1), loss(0), loss(0.5)] == pytest.approx(-np.log([0.75, 0.25, (0.75 * 0.25) ** 0.5]))
    assert loss(1, penalty=4) == pytest.approx(-math.log(0.75) + 6 + LN3**2)


def test_snippets_are_of_equal_length_from_one_episode_each_and_never_from_a_tie():
    trex = model("trex", [0], snippet_length=3, batch_size=500)
    lengths, scores = np.array([2, 5, 4, 6]), np.array([0.0, 1, 1, 2])
    pairs = trex._snippets(Columns(vector=torch.arange(lengths.sum())), lengths, scores)
    (worse, better), real = pairs.features.vector.numpy().reshape(pairs.real.shape), pairs.real[0]
    assert (pairs.real[1] == real).all()
    episode = np.repeat(range(4), lengths)
    assert all((episode[rows] == episode[rows[:, :1]]).all() for rows in (worse, better))
    pairs = set(zip(episode[worse[:, 0]].tolist(), episode[better[:, 0]].tolist(), real.sum(1).tolist(), strict=True))
    assert pairs == {(0, 1, 2), (0, 2, 2), (0, 3, 2), (1, 3, 3), (2, 3, 3)}


def test_trex_standardises_what_it_learned_and_needs_unequal_returns():
    data = {"observations": [0, 0, 1, 1], "terminals": [0, 1, 0, 1], "rewards": [0, 0, 5, 5]}
    rewards = model("trex", data, updates=30).estimate(make_batch(steps([0, 1])))
    assert rewards.tolist() == pytest.approx([-1, 1], abs=0.05)
    with pytest.raises(ConfigError, match="all 2 in data.source have the same"):
        model("trex", {**data, "rewards": [1, 0, 0, 1]}).prepare()


def test_guided_costs_loss_weighs_each_episode_by_its_probability_and_stays_finite():
    costs, log_q = torch.tensor([0, LN2]), torch.tensor([0.25, 0.5]).log()
    assert likelihood_loss(torch.tensor([1.0, 3]), costs, log_q).item() == pytest.approx(2 + math.log((4 + 1) / 2))
    assert likelihood_loss(torch.zeros(1), costs, log_q - 1000).item() == pytest.approx(1000 + math.log(2.5))


def test_guided_cost_pays_minus_the_cost_and_the_entropy_and_learns_from_whole_episodes():
    guided = model("guided-cost", [-1, 1], hidden_sizes=[], actions=False, clone_updates=1)
    guided.prepare()
    set_line(guided.networks.cost, LN3)
    rows = Columns(steps([0, 1], [0, 1]), behaviour=np.float32([[0, LN3]] * 2))
    expected = [-5 - math.log(0.25), -7.5 - math.log(0.75)]
    assert guided.estimate(make_batch(rows)).tolist() == pytest.approx(expected)
    guided.observe(side_by_side(rows))
    assert guided.update(to_tensors(rows)) == {}
    guided.observe(side_by_side(Columns(rows, terminated=np.array([True, False]))))
    (episode,) = guided.state_dict()["sampled"]
    assert np.exp(to_arrays(episode).log_q) == pytest.approx([0.25, 0.75, 0.25])


def test_airls_logit_is_the_shaped_reward_less_the_log_probability_and_it_pays_the_reward_alone():
    """The networks read 1 as ln 2, and 3 as twice that. In those units, with g = 2s' and h = s, a step from 1 to 3 has
    f = 4 + 2/2 - 1, or 4 - 1 if it terminates.
    """
    chosen = {"type": "airl", "hidden_sizes": [], "gradient_penalty": 0}
    cfg = load_config("ppo", "policy.discount_factor=0.5", reward_model=chosen, data="data.npz")
    policy = PPOPolicy(LINE, TWO, cfg.policy, seed=0, compile=False)
    policy.distribution = lambda obs: torch.distributions.Categorical(torch.tensor([0.25, 0.75]).expand(len(obs), 2))
    places = np.float32([[-1], [1]])
    saved({"observations": places, "next_observations": places, "actions": [0, 0], "terminals": [False, True]})
    airl = make_reward_model(cfg, SimpleNamespace(observation_space=LINE, action_space=TWO), policy=policy)
    airl.prepare()
    set_line(airl.networks.reward, 2)
    set_line(airl.networks.potential, 1)
    own = Columns(steps([1, 1], actions=[0, 1], ends=[1]), next_obs=np.float32([[3], [3]]), behaviour=np.zeros((2, 2)))
    assert airl.estimate(own).tolist() == pytest.approx([4 * LN2] * 2)
    airl._draw = lambda count, size: np.arange(size) % 2  # the expert's two steps have f = -2 - 1/2 + 1, and 2 - 1
    expert, ours = LN2 * np.array([-1.5, 1]) - math.log(0.25), LN2 * np.array([4, 3]) - np.log([0.25, 0.75])
    assert airl.update(own)["loss"] == pytest.approx((np.logaddexp(0, -expert) + np.logaddexp(0, ours)).mean())
