from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import treadle
from engine import ConfigError, TreadleError, make_batch, make_envs, task
from engine.data.batch import to_tensors
from engine.data.columns import Columns
from engine.data.returns import trace_ends
from middleware import StepCollector, postprocessor, trainer
from middleware.collect.rollout import initial_memory
from policies import (
    A2CPolicy,
    A3CPolicy,
    APPOPolicy,
    DQNPolicy,
    IMPALAPolicy,
    PGPolicy,
    PPOPolicy,
    R2D2Policy,
    predict_rows,
)
from policies.execution.compiled import Compiled
from policies.networks.layout import Layout
from policies.networks.unroll import unroll
from tests.helpers import Counter, Spy, config, counters, episode, joined, listed, run
from tests.policies.batches import THREE, VECTOR, observations
from treadle.config.algorithms import policy_class
from treadle.inference.saved import evaluate_run

LSTM = {"model": {"memory": "lstm", "memory_size": 8}}
ONE_INPUT, TWO = Counter().observation_space, Counter.action_space


class Adder(nn.Module):
    """Its state is the sum of the observations so far, and so is its value."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def initial_state(self):
        return torch.zeros(1)

    def encode(self, obs):
        return self.scale * obs

    def remember(self, encoded, state):
        return state + encoded, state + encoded

    def forward(self, features):
        return torch.cat([features, -features], dim=1)

    def value(self, features):
        return features[:, 0]


def three_pieces():
    """Observations 3 and 4 in mid-episode, then an episode of 1, 2 and 3, then another stream's 10.

    Only the first row of each holds a true state.
    """
    rows = joined(episode([0, 0], "truncated", start=3), episode([0, 0, 0], start=1), episode([0], start=10))
    return rows | {"cut": np.arange(6) >= 4, "state_in": np.float32([[3], [-99], [0], [-99], [-99], [100]])}


def test_each_piece_starts_from_its_stored_state_and_bootstraps_from_the_state_before_the_reset():
    predicted = predict_rows(A2CPolicy(ONE_INPUT, TWO, model=Adder()), to_tensors(three_pieces()))
    assert predicted.value.tolist() == [6, 10, 1, 3, 6, 110]
    assert predicted.next_value().tolist() == [10, 15, 3, 6, 10, 121]
    assert not predicted.next_value().requires_grad


def test_gradients_run_back_through_a_piece_and_no_further():
    policy, batch = A2CPolicy(ONE_INPUT, TWO, model=Adder()), to_tensors(three_pieces())
    jacobian = torch.autograd.functional.jacobian(
        lambda obs: predict_rows(policy, type(batch)(batch, obs=obs)).value, batch.obs
    )
    assert torch.equal(jacobian[..., 0], torch.block_diag(*(torch.ones(size, size).tril() for size in (2, 3, 1))))


def test_a_users_recurrent_model_gets_advantages_from_its_unrolled_values():
    batch = A2CPolicy(ONE_INPUT, TWO, model=Adder()).postprocess_trajectory(three_pieces())
    assert listed(batch, "value_target") == [3.75, 7.5, 1.25, 2.5, 5, 60.5]


def second_rollout(preset, make=lambda cfg: counters(cfg, 3, 5), cell="lstm"):
    """A policy with a memory, and rows that it collected from mid-episode on."""
    cfg = config(preset, "policy.collect.steps_per_env=7", policy={"model": LSTM["model"] | {"memory": cell}})
    envs, batches = make(cfg), []
    policy = policy_class(cfg)(envs.observation_space, envs.action_space, cfg.policy)
    stages = StepCollector(cfg, policy, envs), postprocessor(cfg, policy)
    run(*stages, lambda ctx: batches.append(to_tensors(ctx.train_data)), steps=2)
    return policy, batches[-1]


@pytest.mark.parametrize(
    "make",
    [
        lambda cfg: counters(cfg, 3, 5),
        lambda cfg: make_envs(cfg, env=lambda: Counter(4, "truncated", in_dict=True)),
        lambda cfg: make_envs(cfg, env=lambda: gym.make("Pendulum-v1", max_episode_steps=4)),
        lambda cfg: make_envs(cfg, env=lambda num_envs: gym.vector.SyncVectorEnv([lambda: Counter(4)] * num_envs)),
    ],
    ids=["two-streams", "dict", "continuous", "next-step-reset"],
)
def test_unrolled_outputs_equal_the_actors(make):
    policy, batch = second_rollout("impala", make)
    assert batch.state_in.cell[0].any()
    assert not batch.state_in.cell[1:][(batch.terminated | batch.truncated)[:-1] & ~batch.cut[:-1]].any()
    torch.testing.assert_close(predict_rows(policy, batch).distribution.inputs, batch.behaviour, rtol=1e-4, atol=1e-8)


@pytest.mark.parametrize("preset", ["ppo", "a2c", "a3c", "impala", "appo"])
@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_an_update_reaches_every_weight(preset, cell):
    policy, batch = second_rollout(preset, cell=cell)
    before = policy.get_weights()
    policy.learn_on_batch(batch)
    assert [name for name, weight in policy.get_weights().items() if torch.equal(weight, before[name])] == []
    assert policy.needs_order


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_compiled_acting_equals_eager(cell):
    cfg = {"model": LSTM["model"] | {"memory": cell}}
    with task.start({"run": {"env_steps": 10**6}}):
        eager, compiled = (A3CPolicy(VECTOR, THREE, cfg, seed=0, compile=mode) for mode in (False, None))
    compiled.prepare()
    results = []
    for policy in (eager, compiled):
        state = initial_memory(policy, THREE, 4)["state"]
        for seed in range(3):
            action, state, _ = policy.compute_actions(observations(VECTOR, 4, seed), state)
        results.append({"action": action, **state})
    torch.testing.assert_close(*results)
    assert compiled.compile_plan.compiles_acting


def test_a_loaded_agent_remembers_until_it_is_reset():
    settings = ("run.env_steps=100", "run.compile=false", "eval.episodes=1", "env.kwargs.max_episode_steps=9")
    result = treadle.train("a3c", "run.collectors=0", *settings, env="Pendulum-v1", policy=LSTM, progress=False)
    agent, obs = treadle.load(result.run_dir), np.float32([1, 0, 1])
    first, second = agent.act(obs), agent.act(obs)
    agent.reset()
    assert agent.act(obs) == first != second
    assert evaluate_run(Path(result.run_dir), None, None)["eval_return"] == result.eval_return


@pytest.mark.parametrize("policy_class", [PGPolicy, DQNPolicy])
def test_an_algorithm_that_cannot_train_a_recurrent_model_refuses_it(policy_class):
    with pytest.raises(ConfigError, match=f"{policy_class.__name__} cannot train a recurrent model, and Adder has"):
        policy_class(ONE_INPUT, TWO, model=Adder())


def test_mistakes_with_a_recurrent_model_are_named(monkeypatch):
    policy = IMPALAPolicy(VECTOR, spaces.Box(-1, 1), LSTM)
    with pytest.raises(TreadleError, match="compute_actions needs `state`"):
        policy.compute_actions(observations(VECTOR, 1))
    with pytest.raises(TreadleError, match="Use predict_rows"):
        policy.distribution(torch.zeros(1, 3))
    monkeypatch.delattr(Adder, "remember")
    with pytest.raises(ConfigError, match=r"APPOPolicy's recurrent model needs a method remember\(encoded, state\)"):
        APPOPolicy(ONE_INPUT, TWO, model=Adder())


def test_ppos_critics_are_unrolled_from_the_stored_states():
    class TwoCritics(Adder):
        def bonus_value(self, features):
            return 2 * features[:, 0]

    cfg = {"gae_lambda": 1, "bonus_head": {"discount_factor": 0.5}}
    rows = three_pieces() | {"behaviour": np.zeros((6, 2), np.float32)}
    batch = PPOPolicy(ONE_INPUT, TWO, cfg, model=TwoCritics()).postprocess_trajectory(rows)
    assert listed(batch, "value", "value_target") == [[6, 10, 1, 3, 6, 110], [3.75, 7.5, 1.25, 2.5, 5, 60.5]]
    assert listed(batch, "bonus_value_target") == [0.625, 1.25, 2.5, 5, 10, 121]


@pytest.mark.parametrize(
    ("batch_size", "sizes", "wanted"),
    [
        (6, [6, 6, 3], [[0, 1, 2], [3, 4, 5], [6, 7, 8], [9, 10], [11], [12, 13, 14]]),
        (None, [15], [[0, 1, 2], [3, 4, 5], [6, 7, 8], [9, 10], [11], [12, 13, 14]]),
        (4, [4, 4, 4, 3], [[0, 1, 2], [3], [4, 5, 6], [7], [8, 9, 10], [11], [12, 13, 14]]),
    ],
)
def test_ppo_shuffles_sequences_into_minibatches_of_one_size(batch_size, sizes, wanted):
    cfg = config("ppo", policy={"learn": {"sequence_length": 3, "batch_size": batch_size, "epochs": 1}})
    rows = joined(episode(range(7), "terminated"), episode([7, 8], "truncated"), episode(range(9, 15)))
    policy = Spy()
    policy.needs_order = True
    run(trainer(cfg, policy), train_data=make_batch(rows | {"cut": np.isin(np.arange(15), [10, 14])}))
    sequences = [
        part.tolist() for batch in policy.batches for part in np.split(batch.reward, np.flatnonzero(batch.cut) + 1)[:-1]
    ]
    assert sequences != sorted(sequences) == wanted
    assert [len(batch.reward) for batch in policy.batches] == sizes


@pytest.mark.parametrize("seed", range(8))
def test_fixed_shapes_give_the_features_and_gradients_of_packed_pieces(seed):
    rng, count, model = np.random.default_rng(seed), 40 + seed, Adder()
    flags = {name: rng.random(count) < 0.02 * seed for name in ("terminated", "truncated", "cut")}
    obs, others, state = (rng.integers(1, 9, (count, 1)).astype(np.float32) for _ in range(3))
    next_obs = np.where(trace_ends(flags)[:, None], others, np.roll(obs, -1, 0))
    rows = Columns(flags, obs=obs, next_obs=next_obs, state_in=state)
    results = []
    for batch in map(to_tensors, (rows, Layout.measure(rows, unrolls=True).added_to(rows))):
        now, then = unroll(model, batch)
        results.append([now, then(), *torch.autograd.grad(now.square().sum(), model.scale)])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(("preset", "cell"), [("ppo", "lstm"), ("impala", "gru")])
def test_a_compiled_update_equals_the_eager_one(preset, cell):
    eager, batch = second_rollout(preset, cell=cell)
    compiled = type(eager)(eager.observation_space, eager.action_space, eager.cfg.model_dump(), compile=True)
    compiled.set_weights(eager.get_weights())
    for turn in range(5):  # the ends move, and the last two calls are unchecked
        batch["truncated"] = torch.arange(len(batch.cut)) % 4 == turn
        assert compiled.learn_on_batch(batch) == pytest.approx(eager.learn_on_batch(batch), rel=1e-3, abs=1e-5)
    assert (compiled.compile_plan.compiles, eager.compile_plan.compiles) == (True, False)
    assert compiled.compile_plan.sizes["update"].compiled == {len(batch.cut)}


def test_a_long_unroll_stays_eager_also_after_a_resume(said):
    rows = episode([0] * 129) | {"cut": np.arange(129) == 128, "state_in": np.zeros((129, 1), np.float32)}
    policy, resumed = (A2CPolicy(ONE_INPUT, TWO, model=Adder(), compile=True) for _ in range(2))
    policy.learn_on_batch(rows | dict.fromkeys(["advantage", "value_target"], np.zeros(129, np.float32)))
    resumed.load_state_dict(policy.state_dict())
    assert any(said("unrolled for over 128 steps"))
    assert not resumed.compile_plan.compiles


def test_each_of_ppos_sequences_starts_from_the_state_that_acted():
    policy, batch = second_rollout("ppo")
    cfg = config("ppo", policy={"learn": {"sequence_length": 2, "batch_size": 4, "epochs": 1}})
    spy = Spy()
    spy.needs_order = True
    run(trainer(cfg, spy), train_data=make_batch(batch))
    for minibatch in map(to_tensors, spy.batches):
        inputs = predict_rows(policy, minibatch).distribution.inputs
        torch.testing.assert_close(inputs, minibatch.behaviour, rtol=1e-4, atol=1e-8)
    assert len(spy.batches) > 2


def to_learn_from():
    return three_pieces() | dict.fromkeys(["advantage", "value_target", "log_prob"], np.zeros(6, np.float32))


@pytest.mark.parametrize("policy_class", [A2CPolicy, IMPALAPolicy])
def test_batch_norm_in_a_users_encoder_counts_no_padding(policy_class, said):
    class Normed(Adder):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(1, momentum=1)

        def encode(self, obs):
            return self.norm(obs)

    policy = policy_class(ONE_INPUT, TWO, model=Normed(), compile=True)
    policy.learn_on_batch(to_learn_from())
    assert policy.model.norm.running_mean.item() == pytest.approx(np.mean([3, 4, 5, 1, 2, 3, 4, 10, 11]))
    assert any(said("runs eagerly: its batch norm"))


@pytest.mark.parametrize("compile", [False, True])
def test_a_hook_may_cut_the_rows_into_more_sequences(compile):
    def cut_everywhere(policy, batch):
        return {"cut": torch.ones_like(batch.cut)}

    def loss(policy, batch):
        return predict_rows(policy, batch).value.sum()

    policy_class = A2CPolicy.with_updates("Short", prepare_batch_fn=cut_everywhere, loss_fn=loss)
    policy, rows = policy_class(ONE_INPUT, TWO, model=Adder(), compile=compile), to_learn_from()
    assert policy.learn_on_batch(rows)["loss"] == (rows["state_in"] + rows["obs"]).sum()
    assert not policy.compile_plan.compiles


def test_r2d2_leaves_alone_a_layer_that_is_called_value():
    class Dueling(Adder):
        def value(self, hidden):
            raise AssertionError

    action, *_ = R2D2Policy(ONE_INPUT, TWO, model=Dueling()).compute_actions(
        np.float32([[-1]]), np.float32([[0]]), epsilon=0
    )
    assert action.tolist() == [1]


def test_a_resumed_policy_compiles_the_same_layouts(monkeypatch):
    """Compiled and eager updates round differently, and only so many layouts are compiled."""
    compiled = []
    monkeypatch.setattr("policies.execution.compiled._MOST_FORMS", 1)
    monkeypatch.setattr(Compiled, "_compile", lambda self, rows, due: compiled.append(Layout.of(rows)))
    first, second = to_learn_from(), to_learn_from() | {"cut": np.arange(6) % 2 == 1}
    policy, resumed = (A2CPolicy(ONE_INPUT, TWO, model=Adder(), compile=True) for _ in range(2))
    policy.learn_on_batch(first)
    resumed.load_state_dict(policy.state_dict())
    for rows in (second, first):
        resumed.learn_on_batch(rows)
    assert compiled == [Layout.measure(Columns(first), unrolls=True)] * 2
