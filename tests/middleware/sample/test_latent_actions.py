import math
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces

import middleware as m
from engine import Columns, ConfigError, ReplayBuffer, TreadleError, WiringError, make_envs
from engine.checkpoint import weights_sha256
from policies import TD3Policy, TD3VAEPolicy
from policies.continuous.codec import ActionCodec, HybridActions, unit_normal_kl
from policies.continuous.settings import VAESettings
from policies.continuous.td3_vae import actor_loss
from tests.helpers import run
from tests.policies.recipes import Strict, brief, briefly_trained
from treadle.envs import Quartile

LINE = spaces.Box(-1, 1, (1,))
HYBRID = spaces.Tuple([spaces.Discrete(2), LINE])
MIXED = spaces.Dict(a=spaces.Box(0, 4, (2,)), b=spaces.Discrete(3, start=-1), c=spaces.Box(-10, 0, ()))
TINY = "policy.model.hidden_sizes=[4]", "policy.vae.hidden_sizes=[8]", "policy.vae.pretrain_updates=2"


def column(*values):
    return torch.tensor(values, dtype=torch.float32)[:, None]


@torch.no_grad()
def linear_codec(**settings):
    """The choices are at -0.5 and 0.5. The code of x is N(2x, 1), it decodes to half of itself, and no change."""
    codec = ActionCodec(LINE, HYBRID, VAESettings(embedding_size=1, latent_size=1, hidden_sizes=(), **settings))
    for parameter in codec.parameters():
        parameter.zero_()
    codec.table.copy_(column(-0.5, 0.5).atanh())
    codec.encoder.layers[0].weight[0, 2], codec.decoder.layers[0].weight[0, 2] = 2, 0.5
    return codec


def test_a_flat_action_splits_and_joins():
    actions, flat = HybridActions(MIXED), torch.tensor([[0.0, 3, -1, -5]])
    choice, parameters = actions.split(flat)
    assert (choice.tolist(), parameters.tolist()) == ([0], [[-1, 0.5, 0]])
    assert actions.join(choice, parameters).equal(flat)


@pytest.mark.parametrize(("free_nats", "priced"), [(0, 0.5), (3, 3)])
def test_the_loss_by_hand(free_nats, priced):
    assert unit_normal_kl(column(1), column(math.log(2))).item() == pytest.approx(2 - math.log(2))
    loss = linear_codec(free_nats=free_nats).loss(column(0), torch.tensor([[1, 0.5]]), column(0.3), column(0.4))
    assert {name: stat.item() for name, stat in loss.stats.items()} == pytest.approx(
        {"reconstruction": 0.04, "kl": 0.5, "dynamics": 0.09}
    )
    assert loss.value.item() == pytest.approx(0.04 + 0.5 * priced + 0.9)


def test_the_actor_reaches_the_central_96_percent_of_codes_and_the_nearest_choice():
    codec, zeros = linear_codec(), torch.zeros(101, 1)
    codec.bound(zeros, torch.cat([zeros, torch.linspace(0, 1, 101)[:, None]], dim=1), zeros)
    choice, parameters = codec.decode(zeros[:2], torch.tensor([[-0.01, -1], [0.01, 1]]))
    assert (choice.tolist(), parameters.ravel().tolist()) == ([0, 1], pytest.approx([0.02, 0.98], abs=1e-6))


def test_only_the_stale_part_of_a_latent_action_is_encoded_afresh():
    stored, zeros = torch.tensor([[0.9, 0.5], [-0.9, 0.5], [0.9, -1]]), torch.zeros(3, 1)
    fresh, stale = linear_codec().refreshed(zeros, torch.tensor([[1, 0.2]] * 3), stored, zeros)
    torch.testing.assert_close(fresh, torch.tensor([[0.9, 0.5], [0.5, 0.5], [0.9, 0.4]]))
    assert (stale.tolist(), stored[1, 0].item()) == ([False, True, True], pytest.approx(-0.9))


def test_centring_costs_the_mean_square_of_the_actors_point_and_nothing_for_its_code():
    def loss(weight):
        vae = {"embedding_size": 2, "latent_size": 1, "centring_weight": weight}
        policy = TD3VAEPolicy(LINE, HYBRID, {"vae": vae}, seed=0)
        *_, weights, bias = policy.model.actor.parameters()
        with torch.no_grad():
            weights.zero_()
            bias.copy_(torch.tensor([1.0, -3, 7]))
        return actor_loss(policy, Columns(obs=column(0, 1))).item()

    assert loss(0.1) - loss(0) == pytest.approx(0.1 * (1 + 9) / 2)


def test_random_actions_are_even_over_the_real_ones():
    policy = TD3VAEPolicy(LINE, MIXED, seed=0)
    actions = policy.compute_actions(np.zeros((3000, 1), np.float32), epsilon=1)[0]
    assert np.unique(actions[:, 2], return_counts=True)[1] == pytest.approx([1000] * 3, abs=100)
    assert (actions[:, 3].mean(), actions[:, 3].std()) == pytest.approx((-5, 10 / 12**0.5), abs=0.2)


def test_the_decoder_travels_with_the_weights_and_acts_alike_on_numpy():
    cfg = brief("td3-vae", *TINY, "policy.normalize.observations=true")
    trained, _ = briefly_trained(cfg, lambda: Strict(spaces.Dict(x=LINE), MIXED), compiles_acting=True)
    other = TD3VAEPolicy(trained.observation_space, MIXED, cfg.policy, seed=1)
    other.set_weights(trained.get_weights())
    obs = {"x": np.linspace(-1, 1, 9, dtype=np.float32)[:, None]}
    np.testing.assert_allclose(*(each.compute_actions(obs, explore=False)[0] for each in (trained, other)), atol=1e-5)
    assert trained.compile_plan.compiles_acting


def test_each_setting_takes_effect():
    def weights(*changes, env=Quartile):
        cfg = brief("td3-vae", *TINY, *(f"policy.{each}" for each in ("vae.free_nats=0", "vae.period=2", *changes)))
        return weights_sha256(briefly_trained(cfg, env)[0].get_weights())

    changes = {"embedding_size": 2, "latent_size": 2, "hidden_sizes": [3], "learning_rate": 0, "batch_size": 3}
    changes |= {"pretrain_updates": 0, "period": 1, "kl_weight": 0, "free_nats": 9, "dynamics_weight": 0}
    changes |= {"central_share": 0.5, "tolerance": 2, "centring_weight": 1}
    assert changes.keys() == VAESettings.model_fields.keys()
    usual = weights()
    assert [name for name, value in changes.items() if weights(f"vae.{name}={value}") == usual] == []
    longer = partial(Strict, LINE, HYBRID)  # noise is correlated only within an episode
    assert weights(env=longer) == weights(env=longer) != weights("action_noise=ornstein-uhlenbeck", env=longer)


@pytest.mark.parametrize(
    "space", [spaces.Tuple([*HYBRID, spaces.Discrete(2)]), spaces.Tuple([HYBRID[0], spaces.Box(0, np.inf)])]
)
def test_other_actions_are_refused(space):
    with pytest.raises(ConfigError, match="one Discrete and one or more Boxes"):
        TD3VAEPolicy(LINE, space)


def test_the_stage_and_the_policy_need_each_other():
    cfg, buffer_ = brief("td3-vae", *TINY), ReplayBuffer(100)
    with pytest.raises(ConfigError, match="has no VAE"):
        m.latent_action_enhancer(cfg, buffer_, TD3Policy(LINE, LINE))

    def pipeline():
        envs = make_envs(cfg)
        policy = TD3VAEPolicy(envs.observation_space, envs.action_space, cfg.policy, seed=0)
        drawing = m.StepCollector(cfg, policy, envs), m.data_pusher(cfg, buffer_), m.replay_sampler(cfg, buffer_)
        return *drawing, m.trainer(cfg, policy), m.latent_action_enhancer(cfg, buffer_, policy)

    with pytest.raises(TreadleError, match="Put latent_action_enhancer"):
        run(*pipeline()[:-1])
    with pytest.raises(WiringError, match="before trainer"):
        run(*pipeline())
