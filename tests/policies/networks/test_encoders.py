"""An encoder of the user's own, with every built-in head."""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import policies
import treadle
from engine import ConfigError, Task, checkpoint, task
from engine.checkpoint import weights_sha256
from engine.data.batch import to_tensors
from policies import DQNPolicy, PPOPolicy, SACPolicy
from policies.algorithms import BUILT_IN
from policies.networks.flattening import FlatEncoder
from tests.multi_agent.games import Unlike, comings_and_goings
from tests.multi_agent.parts import config
from tests.policies.batches import THREE, VECTOR, observations, random_batch
from tests.policies.meta.test_meta_recipes import trained as meta_trained
from tests.policies.recipes import Strict, actions_for, brief, briefly_trained
from tests.resume.stopping import assert_stops_change_nothing, small
from treadle.inference.exporting import export
from treadle.inference.saved import evaluate_run
from treadle.training import use_recipe

LINE = spaces.Box(-1, 1, (1,))
HYBRID = spaces.Tuple([THREE, LINE])
PIXELS = spaces.Box(0, 255, (36, 36), np.uint8)


class Encoder(nn.Module):
    """For any space. It knows its first weights, and has a `size` that means something else."""

    size = 99

    def __init__(self, observation_space, width: int = 5):
        super().__init__()
        self.space, self.flat = observation_space, FlatEncoder(observation_space)
        self.dense = nn.Linear(self.flat.size, width)
        self.first = self.dense.weight.tolist()

    def forward(self, obs):
        return self.dense(self.flat(obs)).tanh()


class Gives(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def giving(function):
    return lambda: Gives(function)


def own(kind=Encoder, **kwargs):
    return {"model": {"encoder": {"type": kind, "kwargs": kwargs}, "hidden_sizes": [4]}}


def encoders_in(policy):
    return [each for each in policy.model.modules() if isinstance(each, Encoder)]


def learned(policy):
    """For each of the policy's encoders, whether its weights have moved."""
    return [each.dense.weight.tolist() != each.first for each in encoders_in(policy)]


@pytest.mark.parametrize(
    ("settings", "count"),
    [
        *((preset, 1) for preset in ("pg", "ppo", "a3c", "appo", "simple-q", "rainbow", "r2d2")),
        ("ppo policy.model.memory=lstm policy.model.memory_size=3 policy.bonus_head.env_weight=1", 1),
        ("impala policy.model.memory=gru policy.model.memory_size=3", 1),
        ("r2d2 policy.type=ngu", 1),
        ("ddpg", 2),
        ("td3", 3),
        ("sac policy.critics=3", 4),
    ],
)
def test_it_learns_under_each_head_from_a_dict_with_a_mask(settings, count):
    preset, *rest = settings.split()
    inner = spaces.Tuple([VECTOR, spaces.Discrete(3, start=5)])
    env = partial(Strict, inner, actions := actions_for(preset), masked=actions == THREE)
    policy, _ = briefly_trained(brief(preset, *rest, "policy.normalize.observations=false", policy=own()), env)
    assert learned(policy) == [True] * count
    assert all(each.space == env().observation_space for each in encoders_in(policy))


@pytest.mark.parametrize(("name", "actions", "count"), [("bc", THREE, 1), ("cql", LINE, 3), ("cql", THREE, 3)])
def test_it_learns_from_recorded_rows(name, actions, count):
    policy = getattr(policies, BUILT_IN[name][0])(spaces.Discrete(4), actions, own(), seed=0)
    policy.learn_on_batch(random_batch(policy))
    assert learned(policy) == [True] * count


def test_marwils_and_the_hybrid_actors_have_it_too():
    marwil = policies.MARWILPolicy(VECTOR, THREE, own(), seed=0)
    marwil.learn_on_batch(random_batch(marwil))
    cfg = brief("td3-vae", "policy.vae.pretrain_updates=1", policy=own(), env=partial(Strict, VECTOR, HYBRID))
    with Task().start(cfg) as run:
        hybrid = use_recipe(cfg, progress=False)
        run.run(max_step=2)
    assert (learned(marwil), learned(hybrid)) == ([True], [True] * 3)


def test_maml_adapts_it():
    policy, ctx = meta_trained("maml", {"policy.model.encoder": Encoder}, iterations=1)
    name = "encoder.module.dense.weight"
    assert learned(policy) == [True]
    assert not torch.equal(policy.adapt(ctx.train_data)[name], policy.get_weights()[name])


@pytest.mark.parametrize(
    ("preset", "game", "name", "count"),
    [
        ("mappo", comings_and_goings, "b", 4),  # its actor's, and its critic's for a, b and c; d never plays
        ("ca2c", Unlike, "mover_0", 3),  # picker's observations are of another kind
        ("moa-ppo", comings_and_goings, "b", 2),
    ],
)
def test_central_critics_and_models_of_others_have_it(preset, game, name, count):
    cfg = config(preset, game, "policy.model.memory=none", "policy.model.memory_size=256", steps=9, policy=own())
    with Task().start(cfg) as run:
        group = use_recipe(cfg, progress=False)
        run.run(max_step=1)
    assert sum(learned(group[name])) == count


@pytest.mark.parametrize(("kind", "actions"), [(PPOPolicy, THREE), (DQNPolicy, THREE), (SACPolicy, LINE)])
def test_its_trial_draws_nothing_from_the_seeded_streams(kind, actions):
    def drawing(obs):
        return obs + 0 * (torch.rand(()) + np.random.random())

    before = np.random.get_state()[1:3]
    usual, custom = (kind(VECTOR, actions, {"model": {"encoder": e}}, seed=0) for e in ("flat", giving(drawing)))
    assert weights_sha256(usual.get_weights()) == weights_sha256(custom.get_weights())
    np.testing.assert_equal(np.random.get_state()[1:3], before)


def test_its_trial_leaves_no_statistics_and_sizes_lazy_layers():
    class Counting(nn.Sequential):
        def __init__(self, action_space):
            super().__init__(nn.LazyLinear(2 * action_space.shape[0]), nn.BatchNorm1d(2))
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, obs):
            self.calls += 1
            return super().forward(obs)

    model = SACPolicy(VECTOR, LINE, own(Counting), seed=0).model
    first, second = (critic.encoder.module for critic in model.critics)
    assert (first[1].running_mean.tolist(), first[1].num_batches_tracked, first[1].training) == ([0, 0], 0, True)
    assert first.calls == 1  # the call that sized its lazy layer
    assert first[0].weight.shape == (2, 3)
    assert not torch.equal(first[0].weight, second[0].weight)


def test_it_is_told_of_normalised_observations_and_gets_those():
    counts = spaces.Dict(count=spaces.Box(0, 99, (2,), np.int64), image=PIXELS)
    told = []

    def make(observation_space):
        told.append(observation_space)
        return nn.Sequential(Gives(lambda obs: obs["count"]), nn.Linear(2, 3))

    policy = DQNPolicy(counts, THREE, {**own(make), "normalize": {"observations": True}})
    assert told == [spaces.Dict(count=spaces.Box(-10, 10, (2,)), image=PIXELS)]
    assert policy.compute_actions(observations(counts, 2))[0].shape == (2,)
    with pytest.raises(ConfigError, match=r"fails on .*count \[3, 2\] of torch.int64"):
        DQNPolicy(counts, THREE, own(make))


def test_one_that_learns_is_shared_so_large_rewards_are_scaled():
    policy = PPOPolicy(VECTOR, THREE, own(), seed=0)
    obs = to_tensors(observations(VECTOR, 2))
    torch.testing.assert_close(policy.model.forward_with_value(obs), (policy.model(obs), policy.model.value(obs)))
    assert policy.normalizer.scales_rewards


def test_a_config_records_its_defaults_and_keeps_a_built_in_name_plain():
    def recorded(encoder):
        return treadle.load_config("ppo", policy={"model": {"encoder": encoder}}).policy.model.encoder

    name = f"{__name__}:Encoder"
    assert recorded(Encoder) == recorded(name) == {"type": name, "kwargs": {"width": 5}}
    assert recorded("nature") == recorded({"type": "nature"}) == "nature"
    assert recorded({"type": "a3c", "kwargs": {"channels": 2}}) == {"type": "a3c", "kwargs": {"channels": 2}}


def test_an_algorithm_may_have_it_by_default():
    kind = DQNPolicy.with_updates(defaults={"model": {"encoder": {"type": Encoder, "kwargs": {"width": 2}}}})
    assert kind(VECTOR, THREE).model.encoder.size == 2
    assert encoders_in(kind(VECTOR, THREE, {"model": {"encoder": "flat"}})) == []
    assert encoders_in(kind(VECTOR, THREE, model=nn.Linear(3, 3))) == []


@pytest.mark.parametrize(("name", "kwargs", "size"), [("nature", {"features": 7}, 7), ("a3c", {"channels": 2}, 18)])
def test_the_built_in_ones_take_kwargs(name, kwargs, size):
    space = spaces.Dict(image=PIXELS, vector=VECTOR)
    assert DQNPolicy(space, THREE, own(name, **kwargs)).model.encoder.size == size + 3


@pytest.mark.parametrize(
    ("encoder", "message"),
    [
        ({"type": Encoder, "kwargs": {"widht": 2}}, r"encoder.kwargs.widht: Encoder takes no such .*mean 'width'"),
        ({"type": Encoder, "kwargs": {"width": "wide"}}, "encoder.kwargs.width: should be a valid integer"),
        ({"type": Encoder, "kwarg": {}}, "encoder.kwarg: no such setting. Did you mean 'kwargs'"),
        ({"kwargs": {"width": 2}}, "encoder: should be a name, or"),
        ({"type": "auto", "kwargs": {"width": 2}}, "encoder: auto takes no kwargs"),
        ({"type": "nature", "kwargs": {"features": 0}}, "encoder.kwargs.features: should be greater"),
        (lambda obs_space: None, "encoder.kwargs.obs_space is missing.*observation_space"),
        ("natur", "encoder: unknown encoder 'natur'. Did you mean 'nature'"),
        ("aut", "encoder: unknown encoder 'aut'. Did you mean 'auto'"),
        ("nowhere:Encoder", "encoder: cannot import 'nowhere'"),
        (f"{__name__}:Decoder", "encoder: module .* has no 'Decoder'"),
        (nn.Flatten(), "encoder: .* give the class and not an object"),
    ],
)
def test_mistakes_in_naming_it_show_as_the_config_is_read(encoder, message):
    with pytest.raises(ConfigError, match=f"^policy.model.{message}"):
        treadle.load_config("dqn", policy={"model": {"encoder": encoder}})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: 3, "gave a int. Make it a torch.nn.Module"),
        (lambda observation_space: observation_space.n, r"cannot be built for Box.*AttributeError"),
        (lambda: nn.Linear(2, 2), r"fails on a batch of observations \(\[3, 3\] of torch.float32\)"),
        (giving(lambda obs: (obs, obs)), "gave a tuple"),
        (giving(lambda obs: obs[:, None]), r"gave \[3, 1, 3\] for a batch of 3, and should give \[3, features\]"),
        (giving(torch.squeeze), r"gave \[3\] for a batch of 1"),
        (giving(lambda obs: obs @ obs.T), "gave 3 features for each of 3 observations, and 1 for one"),
        (giving(torch.Tensor.double), r"gave torch.float64, and should give float32. Add .float\(\)"),
    ],
)
def test_mistakes_in_what_it_gives_show_as_the_policy_is_built(make, message):
    with pytest.raises(ConfigError, match=f"^policy.model.encoder: .*{message}"):
        DQNPolicy(VECTOR, THREE, own(make))


def test_it_is_refused_beside_a_whole_network():
    with pytest.raises(ConfigError, match="policy.model.encoder would have no effect.*policy.model.encoder=auto"):
        DQNPolicy(VECTOR, THREE, {"model": {"encoder": Encoder}}, model=nn.Linear(3, 3))


@pytest.mark.parametrize("consent", [False, None, True])
def test_it_is_compiled_unless_that_is_refused(consent, said):
    with task.start({"seed": 0, "run": {"compile": True}}):
        plan = DQNPolicy(VECTOR, THREE, {"model": {"encoder": Encoder, "compile": consent}}).compile_plan
        plan.prepare()
    assert (plan.compiles, plan.compiles_acting) == (consent is not False,) * 2
    assert said("compile is false for your own encoder") == [True] * (consent is False)


def test_a_run_with_it_resumes_loads_evaluates_and_exports():
    onnxruntime = pytest.importorskip("onnxruntime")
    Path("my_parts.py").write_text(f"from {__name__} import Encoder\n")
    settings = "policy.model.encoder={type: 'my_parts:Encoder', kwargs: {width: 6}}", "policy.model.hidden_sizes=[4]"
    settings += "env.frame_stack=2", "policy.model.norm=batch", "policy.learn.optimizer.type=radam"
    assert_stops_change_nothing("rainbow", *small("rainbow"), "run.env_steps=160", *settings, stops=(4,))
    agent, folder = treadle.load("stopped"), Path("stopped")
    (encoder,) = encoders_in(agent.policy)
    assert encoder.dense.weight.shape == (6, 2 * 4)
    assert evaluate_run(folder, 1, 0)["weights_sha256"] == weights_sha256(agent.policy.get_weights())
    session = onnxruntime.InferenceSession(export(folder, None, None, False, False)["model"])
    obs = np.random.default_rng(0).normal(0, 3, (200, 4)).astype(np.float32)
    first = {"obs": obs, "state.started": np.zeros(200, bool), "state.frames": np.zeros((200, 2, 4), np.float32)}
    wanted = agent.policy.compute_actions(np.stack([obs, obs], 1), explore=False)[0]
    assert set(wanted) == {0, 1}
    assert session.run(["action"], first)[0].tolist() == wanted.tolist()
    with pytest.raises(ConfigError, match="policy.model.encoder.kwargs.width cannot change"):
        treadle.train("policy.model.encoder.kwargs.width=7", resume="stopped")


@pytest.mark.skipif(sys.platform == "win32", reason="needs roles")
def test_collectors_build_it_and_step_it_through_a_shared_rmsprop(workers):
    settings = "run.collectors=1", "run.env_steps=100", "env.num_envs=1", "eval.episodes=1", "run.compile=false"
    result = treadle.train("a3c", *settings, "policy.learn.optimizer.type=rmsprop", policy=own(), progress=False)
    state = checkpoint.load(checkpoint.latest(Path(result.run_dir)))["parts"]["policy"]
    squares = state["updater"]["optimizers"]["model"]["squares"]
    assert (squares[0].shape, bool(squares[0].all())) == ((5, 4), True)  # the encoder's, which only a collector saw
