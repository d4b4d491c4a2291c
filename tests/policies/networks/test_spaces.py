"""A legal space works, or is refused by name before training."""

import math
import tempfile
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from torch import distributions, nn

from engine import ConfigError, checkpoint
from engine.envs.spaces import each_env_action, leaf_spaces, no_action, space_from_state, to_env_actions
from policies import DQNPolicy, Joint, PPOPolicy
from policies.networks.flattening import holds_pixels
from policies.networks.layout import picking
from tests.helpers import episode
from tests.policies.batches import THREE, VECTOR, observations
from tests.policies.recipes import (
    ACTOR_CRITICS,
    ALGORITHMS,
    CONTINUOUS,
    Q_LEARNERS,
    Strict,
    actions_for,
    brief,
    briefly_trained,
)
from tests.policies.test_algorithms import linear, set_line
from treadle.inference.agent import Agent

NESTED = spaces.Dict(
    [
        ("turn", spaces.Discrete(3, start=-1)),
        ("arm", spaces.Tuple([spaces.Box(0, 10, (2,), np.float64), spaces.MultiBinary(2)])),
    ]
)


def test_indices_reach_the_environment_from_the_start_and_the_start_trains_output_0():
    space = spaces.Discrete(3, start=-1)
    policy, taken = linear(DQNPolicy, space, dueling=False), []
    for best in np.eye(3).tolist():
        set_line(policy.model.body, best)
        taken += each_env_action(space, policy.compute_actions(np.zeros((1, 1)), explore=False)[0])
    gradients, _ = policy.compute_gradients(episode([5], "terminated", action=np.array([-1])))
    assert (taken, gradients["model"][1].tolist()) == ([-1, 0, 1], [-1, 0, 0])


def test_a_multidiscrete_space_has_a_logit_for_each_value_and_keeps_its_shape():
    policy = linear(PPOPolicy, spaces.MultiDiscrete([[2, 3], [4, 5]], start=[[0, 10], [-5, 0]]))
    set_line(policy.model.actor, [0, 1, 1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 1])
    action, _, extras = policy.compute_actions(np.zeros((1, 1)), explore=False)
    assert (extras["behaviour"].shape, action.tolist()) == ((1, 14), [[[1, 10], [-3, 4]]])


def test_a_nested_action_is_flat_for_the_policy_and_whole_for_the_environment():
    flat = np.float32([[2.5, 11, 1, 0, -1], [-3, 4, 0, 1, 1]])  # arm comes before turn
    first, second = each_env_action(NESTED, flat)
    np.testing.assert_equal(first, {"turn": -1, "arm": ([2.5, 10], [1, 0])})
    assert (first in NESTED, second in NESTED) == (True, True)
    together = to_env_actions(NESTED, flat)
    np.testing.assert_equal(together, {"turn": [-1, 1], "arm": ([[2.5, 10], [0, 4]], [[1, 0], [0, 1]])})
    assert (together in gym.vector.utils.batch_space(NESTED, 2), no_action(NESTED).shape) == (True, (5,))


def test_an_integer_box_gets_the_nearest_allowed_values():
    actions = to_env_actions(spaces.Box(0, 200, (4,), np.uint8), np.float32([[-3, 0.6, 1.4, 300]]))
    assert (actions.tolist(), actions.dtype) == ([[0, 1, 1, 200]], np.uint8)


@pytest.mark.parametrize(
    ("low", "high", "means", "deviations"),
    [
        ([0, -1], [10, 3], [[0, -1], [5, 1], [10, 3]], [5, 2]),
        ([300, -np.inf], [np.inf, np.inf], [[299, -1], [300, 0], [301, 1]], [1, 1]),
        ([7, -1e30], [7, 1e30], [[6, -1], [7, 0], [8, 1]], [1, 1]),
    ],
)
def test_outputs_of_minus_one_and_one_are_a_boxs_bounds(low, high, means, deviations):
    policy = linear(PPOPolicy, spaces.Box(np.float32(low), np.float32(high)))
    set_line(policy.model.actor, [-1.0, -1.0], weight=1)
    gaussian = policy.distribution(torch.tensor([[0.0], [1], [2]]))
    assert (gaussian.mean.tolist(), gaussian.log_std[0].exp().tolist()) == (means, pytest.approx(deviations))


def test_a_joint_distribution_agrees_with_torch_on_the_sum_of_its_parts():
    def parts(row):  # two means, two bits of two logits, three logits, and two log deviations
        categoricals = [distributions.Categorical(logits=row[:, a:b]) for a, b in [(2, 4), (4, 6), (6, 9)]]
        return [distributions.Independent(distributions.Normal(row[:, :2], row[:, 9:].exp()), 1), *categoricals]

    inputs = torch.randn(2, 6, 11, generator=torch.Generator().manual_seed(0))
    ours, other = (Joint(each, NESTED) for each in inputs)
    theirs, their_other = map(parts, inputs)
    action = other.mode()
    pieces = action[:, :2], action[:, 2], action[:, 3], action[:, 4] + 1
    torch.testing.assert_close(pieces, tuple(each.mode.float() for each in their_other))
    torch.testing.assert_close(ours.log_prob(action), sum(map(lambda d, a: d.log_prob(a), theirs, pieces)))
    torch.testing.assert_close(ours.entropy(), sum(each.entropy() for each in theirs))
    torch.testing.assert_close(ours.kl(other), sum(map(distributions.kl_divergence, theirs, their_other)))


def test_a_joint_distributions_components_are_drawn_independently():
    row = [3, -1, *np.log([0.5, 0.5, 0.2, 0.8, 0.1, 0.3, 0.6, 2, 1])]
    noise = torch.from_numpy(Joint.noise(np.random.default_rng(0), 50_000, NESTED))
    drawn = Joint(torch.tensor(row).float().expand(50_000, -1), NESTED).sample(noise)
    assert drawn.mean(0).tolist() == pytest.approx([3, -1, 0.5, 0.8, 0.5], abs=0.03)
    assert drawn.std(0)[:2].tolist() == pytest.approx([2, 1], abs=0.03)
    torch.testing.assert_close(drawn.T.corrcoef(), torch.eye(5), atol=0.02, rtol=0)


def test_the_order_of_a_dicts_keys_changes_nothing_even_after_a_reload(tmp_path):
    box = spaces.Box(0, 9)
    policy = PPOPolicy(spaces.Dict([("b", box), ("a", box)]), spaces.Box(-9, 9))
    state = checkpoint.load(checkpoint.save(tmp_path, 0, policy.state_dict()))
    reloaded = PPOPolicy(space_from_state(state["observation_space"]), policy.action_space, seed=5)
    reloaded.load_state_dict(state)
    acts = [Agent(each).act(obs) for each in (policy, reloaded) for obs in ({"b": [2], "a": [1]}, {"a": [1], "b": [2]})]
    assert len({act.item() for act in acts}) == 1
    assert Agent(policy).act({"a": [2], "b": [1]}) != acts[0]


def test_pixels_stay_bytes_in_replay_and_reach_the_network_as_fractions_in_acting_and_learning():
    class Still(Strict):
        def observe(self):
            return np.uint8([0, 51, 255])

    seen, drawn = set(), []

    def note(module, inputs):
        if isinstance(module, nn.Linear) and module.in_features == 3:
            seen.update((len(inputs[0]), *row) for row in inputs[0].double().round(decimals=5).tolist())

    with nn.modules.module.register_module_forward_pre_hook(note):
        env = partial(Still, spaces.Box(0, 255, (3,), np.uint8), THREE)
        briefly_trained(brief("dqn"), env, last=[lambda ctx: drawn.append(ctx.train_data.obs.dtype)])
    assert (seen, set(drawn)) == ({(2, 0, 0.2, 1), (8, 0, 0.2, 1)}, {torch.uint8})


@pytest.mark.parametrize("space", [THREE, spaces.Box(0, 9, (), np.int8), spaces.MultiBinary([2, 2]), NESTED])
def test_no_action_is_shaped_like_a_policys(space):
    action = PPOPolicy(VECTOR, space).compute_actions(observations(VECTOR, 1))[0][0]
    assert (no_action(space).shape, no_action(space).dtype) == (action.shape, action.dtype)


SHAPES = st.lists(st.integers(1, 3), max_size=3).map(tuple)
SOME_AXES = SHAPES.filter(bool)
FLOAT_BOUNDS = [(-1, 1), (300, 500), (0, np.inf), (-np.inf, -2), (-np.inf, np.inf), (4, 4)]
INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]


@st.composite
def multidiscretes(draw):
    shape = draw(SOME_AXES)
    size = math.prod(shape)
    nvec, start = (draw(st.lists(st.integers(*ends), min_size=size, max_size=size)) for ends in [(1, 3), (-1, 1)])
    dtype = draw(st.sampled_from([np.int8, np.int64]))
    return spaces.MultiDiscrete(np.reshape(nvec, shape), dtype, start=np.reshape(start, shape))


def boxes(bounds, shapes, dtypes):
    return st.builds(
        lambda ends, *rest: spaces.Box(*ends, *rest), st.sampled_from(bounds), shapes, st.sampled_from(dtypes)
    )


def nested(leaves):
    keys = st.sampled_from(["a", "b", "values", "items", "0", "é/ü"])

    def branches(parts):
        dicts = st.dictionaries(keys, parts, min_size=1, max_size=3).map(lambda each: spaces.Dict(list(each.items())))
        return dicts | st.lists(parts, min_size=1, max_size=3).map(spaces.Tuple)

    return st.recursive(leaves, branches, max_leaves=4)


DISCRETES = st.builds(lambda n, start: spaces.Discrete(n, start=start), st.integers(1, 5), st.integers(-3, 3))
ARRAYS = st.one_of(
    DISCRETES,
    multidiscretes(),
    st.builds(spaces.MultiBinary, st.integers(1, 4) | SOME_AXES),
    boxes(FLOAT_BOUNDS, SHAPES, [np.float16, np.float32, np.float64]),
    boxes([(0, 1), (3, 100)], SHAPES, INTEGERS),
    boxes([(0, 1)], SHAPES, [np.bool_]),
)
IMAGES = boxes([(0, 255)], st.sampled_from([(8, 9), (3, 8, 9), (8, 9, 3), (2, 8, 9, 3), (2, 3, 8, 9)]), [np.uint8])


def trains_and_acts_after_a_reload(data):
    def chance(label):
        return data.draw(st.booleans(), label=label)

    preset = data.draw(st.sampled_from(ALGORITHMS))
    is_greedy = preset in (*Q_LEARNERS, "pqn")
    observation_space = data.draw(nested(ARRAYS | IMAGES), label="observations")
    action_space = data.draw(DISCRETES if is_greedy and chance("fits") else nested(ARRAYS), label="actions")
    if preset in CONTINUOUS:  # their tests have the other actions
        action_space = actions_for(preset)
    masked = isinstance(action_space, spaces.Discrete | spaces.MultiDiscrete) and chance("masked")
    leaves = [leaf for _, leaf in leaf_spaces(observation_space)]
    assignments = [f"policy.normalize.rewards={chance('rewards')}", "policy.model.hidden_sizes=[4]"]
    if any(isinstance(leaf, spaces.Box) and not holds_pixels(leaf) for leaf in leaves):
        assignments.append(f"policy.normalize.observations={chance('observations')}")
    if preset in ACTOR_CRITICS and (memory := data.draw(st.sampled_from([None, "lstm", "gru"]))):
        assignments += [f"policy.model.memory={memory}", "policy.model.memory_size=4"]
    cfg, make = brief(preset, *assignments), partial(Strict, observation_space, action_space, masked)
    vector = partial(gym.vector.SyncVectorEnv, [make] * 2, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)
    compiles_acting = not any(map(holds_pixels, leaves)) and chance("compiles_acting")
    train = partial(briefly_trained, cfg, vector if chance("vector") else make, compiles_acting=compiles_acting)
    if is_greedy and not isinstance(action_space, spaces.Discrete):
        with pytest.raises(ConfigError, match="(?s)needs a Discrete action space.*Use ppo"):
            train()
        return

    policy, task = train()
    assert (task.ctx.train_iter > 0, policy.compile_plan.compiles_acting) == (True, compiles_acting)
    with tempfile.TemporaryDirectory() as folder:
        state = checkpoint.load(checkpoint.save(Path(folder), 0, policy.state_dict()))
    assert all(weight.isfinite().all() for weight in state["weights"].values())
    saved_spaces = [space_from_state(state[name]) for name in ("observation_space", "action_space")]
    reloaded, env = type(policy)(*saved_spaces, cfg.policy, seed=1, compile=False), make()
    reloaded.set_weights(state["weights"])
    obs = env.reset(seed=0)[0]
    policy.compile_plan.compiles_acting = False
    action = Agent(reloaded).act(obs)
    np.testing.assert_equal(action, Agent(policy).act(obs))
    env.step(action)


@pytest.mark.filterwarnings("ignore:.*Casting input x")  # Gymnasium's vectors hand on a Box of shape () as a scalar
@pytest.mark.parametrize("examples", [30, pytest.param(600, marks=pytest.mark.learning)])
def test_random_legal_spaces(examples):
    unshrunk = {"phases": [Phase.generate], "deadline": None, "suppress_health_check": list(HealthCheck)}
    seeded = settings(max_examples=examples, derandomize=True, **unshrunk)
    seeded(given(st.data())(trains_and_acts_after_a_reload))()


def test_rows_of_wide_unsigned_observations_are_picked_for_a_memory():
    column = torch.from_numpy(np.array([1, 2**63 + 5, 3], np.uint64))
    assert picking(torch.tensor([1, 0]))(column).tolist() == [2**63 + 5, 1]
