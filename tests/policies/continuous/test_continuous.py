"""DDPG, TD3 and SAC on hand-worked numbers."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from engine import ConfigError
from engine.data.columns import Columns
from policies import DDPGPolicy, SACPolicy, TD3Policy
from policies.networks.bounded import SquashedGaussian
from tests.policies.batches import THREE, VECTOR, observations, random_batch
from tests.policies.recipes import Strict, brief, briefly_trained

LINE = spaces.Box(-1, 1, (1,))
ARM = spaces.Box(np.float32([0, -1]), np.float32([10, 3]))
POLICIES = [DDPGPolicy, TD3Policy, SACPolicy]
SMALL = {"model": {"hidden_sizes": [8]}}


class Constant(nn.Module):
    def __init__(self, *values):
        super().__init__()
        self.values = nn.Parameter(torch.tensor(values, dtype=torch.float32))

    def forward(self, obs):
        return self.values.expand(len(obs if torch.is_tensor(obs) else obs["action_mask"]), -1)


class Line(nn.Module):
    """Q = base + slope * the action's first component."""

    def __init__(self, base, slope):
        super().__init__()
        self.base, self.slope = nn.Parameter(torch.tensor(float(base))), nn.Parameter(torch.tensor(float(slope)))
        self.seen = []

    def forward(self, obs, action):
        self.seen.append(action.detach())
        return self.base + self.slope * action[:, 0]


class Known(Constant):
    def __init__(self, outputs, *critics):
        super().__init__(*outputs)
        self.critics = nn.ModuleList(critics)


def one_row(action, **columns):
    obs = np.zeros((1, 3), np.float32)
    row = Columns(obs=obs, next_obs=obs, action=np.array([action]), reward=np.float32([1]), discount=np.float32([0.5]))
    return Columns({**row, **{name: np.float32([value]) for name, value in columns.items()}})


def test_ddpg_bootstraps_from_its_target_actor_and_target_critic():
    policy = DDPGPolicy(VECTOR, LINE, model=Known([math.atanh(0.5)], Line(2, 4)))
    with torch.no_grad():  # the targets keep the old values
        policy.model.values.fill_(math.atanh(0.25))
        policy.model.critics[0].base.fill_(1)
    gradients, stats = policy.compute_gradients(one_row([-0.5]))
    # The target is 1 + (2 + 4 * 0.5) / 2 = 3, and Q is 1 - 2.
    assert (stats["critic/loss"], stats["priority"][0]) == pytest.approx((16, 4))
    assert [each.item() for each in gradients["critic"]] == pytest.approx([-8, 4])
    # The actor sees the critic after its step, which moved the slope by 0.001.
    assert [each.item() for each in gradients["actor"]] == pytest.approx([-3.999 * (1 - 0.25**2)])


@pytest.mark.parametrize(
    ("mode", "normal", "next_value"),
    [(0, 1, 0.2), (0, 10, 0.3), (0, -10, -0.5), (0.9, 1, -0.2)],
    ids=["first critic", "noise clipped, second critic", "noise clipped below", "action clipped"],
)
def test_td3_takes_the_lower_critic_at_a_smoothed_action(mode, normal, next_value):
    policy = TD3Policy(VECTOR, LINE, model=Known([math.atanh(mode)], Line(0, 1), Line(0.8, -1)))
    stats = policy.learn_on_batch(one_row([0.0], next_normal=[normal]))
    assert stats["critic/next_value"] == pytest.approx(next_value, abs=1e-6)


def test_td3_moves_its_actor_and_targets_every_second_update():
    policy = TD3Policy(VECTOR, ARM, SMALL)
    parts = policy.model.critics, policy.model.actor, policy.target.critics, policy.target.actor
    moved = []
    for seed in range(4):
        before = [nn.utils.parameters_to_vector(part.parameters()) for part in parts]
        policy.learn_on_batch(random_batch(policy, seed=seed))
        after = [nn.utils.parameters_to_vector(part.parameters()) for part in parts]
        moved.append([not torch.equal(*pair) for pair in zip(before, after, strict=True)])
    assert moved == [[True, False, False, False], [True] * 4] * 2


def test_ornstein_uhlenbeck_noise_decays_by_theta_and_starts_each_episode_at_zero():
    cfg = {"action_noise": "ornstein-uhlenbeck", "explore": {"theta": 0.25, "sigma": 0, "random_steps": 0}}
    policy = DDPGPolicy(VECTOR, LINE, cfg, model=Known([0], Line(0, 1)))
    obs, last = observations(VECTOR, 2000), np.full((2000, 1), 0.4, np.float32)
    action, state, _ = policy.compute_actions(obs, last)
    assert (action[0, 0], state[0, 0]) == pytest.approx((0.3, 0.3))
    action, state, _ = policy.compute_actions(obs, last, sigma=0.1)
    assert (state.mean(), state.std()) == pytest.approx((0.3, 0.1), abs=0.01)
    assert policy.compute_actions(obs, last, explore=False)[0].max() == 0

    fragments = []
    cfg = brief("ddpg", "policy.action_noise=ornstein-uhlenbeck")
    briefly_trained(cfg, partial(Strict, VECTOR, ARM), 1, last=[lambda ctx: fragments.append(ctx.trajectories)])
    ended = (fragments[0].terminated | fragments[0].truncated)[:-1]
    assert torch.equal((fragments[0].state_in[1:] == 0).all(-1), ended)


def test_sacs_correlated_noise_keeps_a_share_of_the_last_and_moves_the_action():
    cfg = {"explore": {"correlation": 0.8, "random_steps": 0}}
    policy = SACPolicy(VECTOR, LINE, cfg, model=Known([0, 0], Line(0, 1)))
    obs, last = observations(VECTOR, 4000), np.full((4000, 1), 0.5, np.float32)
    action, state, _ = policy.compute_actions(obs, last)
    assert (state.mean(), state.std()) == pytest.approx((0.4, 0.6), abs=0.03)
    assert action == pytest.approx(np.tanh(state), abs=1e-6)
    assert policy.compute_actions(obs, last, explore=False)[0].max() == 0


@pytest.mark.parametrize("policy_class", POLICIES)
def test_actions_are_uniform_until_the_warm_up_ends(policy_class):
    policy = policy_class(VECTOR, ARM, {**SMALL, "learn": {"warmup_steps": 7}, "explore": {"epsilon": 0.25}})
    assert [policy.exploration(step)["epsilon"] for step in (0, 6, 7)] == [1, 1, 0.25]
    actions = policy.compute_actions(np.zeros((4000, 3), np.float32))[0]
    quantiles = np.quantile(actions, [0, 0.25, 0.5, 1], axis=0).T
    assert quantiles == pytest.approx(np.array([[0, 2.5, 5, 10], [-1, 0, 1, 3]]), abs=0.3)


@pytest.mark.parametrize("policy_class", POLICIES)
@pytest.mark.parametrize(("output", "action"), [(-20, [0, -1]), (0, [5, 1]), (20, [10, 3])])
def test_squashed_outputs_reach_the_environments_scale(policy_class, output, action):
    outputs = [output, output, *[0, 0] * (policy_class is SACPolicy)]
    policy = policy_class(VECTOR, ARM, model=Known(outputs, Line(0, 1)))
    assert policy.compute_actions(observations(VECTOR, 1), explore=False)[0].tolist() == [action]


@pytest.mark.parametrize("policy_class", POLICIES)
@pytest.mark.parametrize(
    ("space", "action", "seen"), [(ARM, [7.5, 0], [0.5, -0.5]), (spaces.Box(300, 500, (2,)), [450, 500], [0.5, 1])]
)
def test_a_stored_action_reaches_the_critic_on_the_policys_scale(policy_class, space, action, seen):
    critic = Line(0, 1)
    policy = policy_class(VECTOR, space, model=Known([0] * (4 if policy_class is SACPolicy else 2), critic))
    policy.learn_on_batch(one_row(action))
    assert critic.seen[0].tolist() == [seen]


def test_a_squashed_gaussians_density():
    # u = 0.5 + 2 * 0.25 = 1, and log π = -0.25² / 2 - ln 2 - ln √(2π) - ln(1 - tanh² 1).
    distribution = SquashedGaussian(torch.tensor([[0.5, math.log(2)]]), LINE)
    action, log_prob = distribution.sample_with_log_prob(torch.tensor([[0.25]]))
    assert (action.item(), log_prob.item()) == pytest.approx((0.761594, -0.775774), abs=1e-5)
    assert distribution.log_prob(action).item() == pytest.approx(-0.775774, abs=1e-5)
    extreme = SquashedGaussian(torch.tensor([[50.0, -99], [0, 99]]), LINE)
    # The log deviations are held to -20 and 2.
    assert extreme.sample_with_log_prob(torch.zeros(2, 1))[1].tolist() == pytest.approx([117.6948, -2.91894], rel=1e-5)
    assert extreme.log_prob(torch.ones(2, 1))[1].isfinite()


def test_sacs_three_losses():
    cfg = {"learn": {"temperature": 0.5, "learning_rate": 0}}
    policy = SACPolicy(VECTOR, LINE, cfg, model=Known([0, 0], Line(3, 0), Line(2, 1)))
    gradients, stats = policy.compute_gradients(one_row([0.0], normal=[0], next_normal=[0], weight=0.5))
    entropy = 0.5 * math.log(2 * math.pi)  # -log π at the mean
    soft_value = 2 + 0.5 * entropy
    errors = np.array([3, 2]) - (1 + 0.5 * soft_value)
    assert stats["critic/loss"] == pytest.approx(0.5 * np.mean(errors**2))
    assert stats["priority"][0] == pytest.approx(np.mean(abs(errors)))
    assert stats["actor/loss"] == pytest.approx(-soft_value)
    # The mean climbs the lower critic's slope through the sample, and the deviation grows for entropy's sake.
    assert [each.tolist() for each in gradients["actor"]] == [pytest.approx([-1, -0.5])]
    assert gradients["temperature"][0].item() == pytest.approx(entropy + 1)


def test_discrete_sac_sums_over_the_allowed_actions():
    masked = spaces.Dict(action_mask=spaces.MultiBinary(3))
    model = Known([0, math.log(3), 9], Constant(4, 0, 99), Constant(0, 8, 99))
    with torch.no_grad():
        model.critics[0].values[1] = 4
    policy = SACPolicy(masked, spaces.Discrete(3, start=-1), {"learn": {"learning_rate": 0}}, model=model)
    obs = Columns(action_mask=np.int8([[1, 1, 0]]))
    gradients, stats = policy.compute_gradients({**one_row(-1), "obs": obs, "next_obs": obs})
    entropy = -0.25 * math.log(0.25) - 0.75 * math.log(0.75)
    assert (stats["critic/q"], stats["critic/next_value"]) == pytest.approx((4, 0.75 * 4 + entropy))
    assert stats["actor/loss"] == pytest.approx(-3 - entropy)
    assert gradients["temperature"][0].item() == pytest.approx(entropy - 0.5 * math.log(2))


@pytest.mark.parametrize("preset", ["ddpg", "td3", "sac"])
@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(-2, 5, (2, 3), np.float64),
        spaces.Box(-1, 1, ()),
        spaces.Box(0, 9, (2,), np.int64),
        spaces.Box(np.float32([0, 2]), np.float32([1, 2])),
        spaces.Dict(wrist=ARM, fingers=spaces.Tuple([LINE, LINE])),
    ],
    ids=["float64 grid", "scalar", "integers", "one fixed", "nested"],
)
@pytest.mark.filterwarnings("ignore:.*maximum and minimum values are equal")
def test_the_environment_gets_actions_that_its_space_contains(preset, space):
    env = partial(Strict, spaces.Box(-1, 1, (2,), np.float64), space)
    policy, task = briefly_trained(brief(preset, "policy.explore.epsilon=0.5"), env)
    assert task.ctx.train_iter > 1
    assert all(weight.isfinite().all() for weight in policy.get_weights().values())


@pytest.mark.parametrize(
    ("policy_class", "space", "cfg", "message"),
    [
        (DDPGPolicy, THREE, {}, r"Discrete\(3\) is not a Box.*Use sac"),
        (SACPolicy, spaces.MultiDiscrete([2, 2]), {}, "MultiDiscrete.*Use ppo"),
        (TD3Policy, spaces.Box(0, np.inf, (1,)), {}, "infinite.*Give the Box the bounds"),
        (SACPolicy, THREE, {"explore": {"epsilon": 0.1}}, "explore.epsilon would have no effect"),
        (SACPolicy, LINE, {"learn": {"temperature": 0}}, "auto_temperature=false"),
        (SACPolicy, LINE, {"auto_temperature": False, "learn": {"target_entropy": -2}}, "target_entropy would have no"),
        (DDPGPolicy, LINE, {"explore": {"theta": 0.5}}, "theta would have no effect"),
        (partial(SACPolicy, model=nn.Linear(3, 2)), LINE, {}, r"needs `critics`.*critic\(obs, action\)"),
    ],
)
def test_refusals(policy_class, space, cfg, message):
    with pytest.raises(ConfigError, match=message):
        policy_class(VECTOR, space, cfg)
