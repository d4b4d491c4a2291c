"""R2D2's arithmetic, and the sequences that reach it through the stages."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation
from torch import nn

import middleware as m
import treadle
from engine import ConfigError, ReplayBuffer, TreadleError, WiringError, make_envs
from engine.data.batch import to_arrays, to_tensors
from engine.data.columns import map_columns, select
from policies import DQNPolicy, R2D2Policy
from policies.losses.temporal_difference import rescale, sequence_priority, unscale
from policies.q_learning.r2d2 import replayed_q
from tests.helpers import Counter, config, counters, episode, run
from tests.policies.batches import THREE, VECTOR
from tests.policies.networks.test_recurrence import ONE_INPUT, TWO, Adder
from tests.policies.recipes import Strict, brief, briefly_trained
from tests.resume.stopping import assert_stops_change_nothing, small


def test_value_rescaling():
    assert rescale(torch.tensor([3.0, -8, 0])).tolist() == pytest.approx([1.003, -2.008, 0])
    assert unscale(torch.tensor([1.003, -2.008, 0])).tolist() == pytest.approx([3, -8, 0])
    values = torch.cat([torch.logspace(-8, 8, 200), -torch.logspace(-8, 8, 200)])
    torch.testing.assert_close(unscale(rescale(values)), values, rtol=1e-6, atol=0)


def test_a_sequences_priority_leaves_out_its_padding():
    errors, valid = torch.tensor([[1.0, -3, 99, 99], [1, 1, 1, 5]]), torch.tensor([[1, 1, 0, 0], [1] * 4]).bool()
    assert sequence_priority(errors, valid).tolist() == pytest.approx([2.7 + 0.2, 4.5 + 0.2])


def settings(length, burn_in, *more):
    layout = f"policy.sequence.length={length}", f"policy.sequence.burn_in={burn_in}", "policy.sequence.overlap=0"
    return config("r2d2", *layout, "policy.value_rescaling=false", *more)


def counting(rewards, end=None):
    """Observations 1, 2, 3 and so on, with an Adder's states. Its Q-values are its new state, and minus that."""
    rows = episode(rewards, end, start=1)
    return rows | {"state_in": rows["obs"].cumsum(0) - rows["obs"]}


def drawn(cfg, rows, starts, *stages):
    """The sequences that start at these rows, after the stages."""
    buffer_ = ReplayBuffer(50)
    m.data_pusher(cfg, buffer_)
    buffer_.push(rows)
    batch = buffer_.gather_sequences(np.array(starts))
    return to_tensors(run(*stages, train_data=batch).train_data if stages else batch)


def adder(cfg):
    return R2D2Policy(ONE_INPUT, TWO, cfg.policy, model=Adder())


def test_burn_in_starts_from_the_stored_state_and_has_no_gradient():
    cfg = settings(2, 2)
    policy, batch = adder(cfg), drawn(cfg, counting([0] * 6, "terminated"), [4])
    assert (batch.obs.ravel().tolist(), batch.state_in[0, 0].item()) == ([3, 4, 5, 6], 3)
    assert batch.terminated.tolist() == [[False, False, False, True]]
    q = replayed_q(policy, policy.model, batch)[1][0, :2, 0]
    assert q.tolist() == [15, 21]
    assert torch.autograd.grad(q[1], policy.model.scale)[0] == 5 + 6
    # The first row bootstraps from 21, the target network's value after its own burn-in, and the second ends.
    assert policy.learn_on_batch(batch)["loss"] == pytest.approx(((0.5 * 21 - 15) ** 2 + 21**2) / 4)


@pytest.mark.parametrize("burn_in", [0, 1, 3])
def test_an_episodes_opening_rows_are_trained_on_from_the_initial_state(burn_in):
    cfg = settings(2, burn_in)
    policy, batch = adder(cfg), drawn(cfg, counting([0] * 6), [0, 2])
    assert (batch.state_in[0, 0].tolist(), batch.valid[0].tolist()) == ([0], [False] * burn_in + [True] * 2)
    assert replayed_q(policy, policy.model, batch)[1][:, :2, 0].tolist() == [[1, 3], [6, 10]]


def test_padding_is_in_no_loss_stat_or_priority():
    cfg = settings(4, 1)
    rows = counting([1 + 2**0.5, 3 + 6**0.5], "terminated") | {"discount": np.zeros(2, np.float32)}  # losses 1 and 3
    stats = adder(cfg).learn_on_batch(drawn(cfg, rows, [0]))
    assert (stats["loss"], stats["q"]) == pytest.approx((2, 2))
    assert stats["priority"] == pytest.approx([0.9 * 6**0.5 + 0.1 * (2**0.5 + 6**0.5) / 2])


def test_every_real_step_counts_alike_times_its_sequences_weight():
    cfg = settings(2, 0)
    batch = drawn(cfg, counting([0] * 3) | {"discount": np.zeros(3, np.float32)}, [0, 2])
    batch["weight"] = torch.tensor([[1, 1], [0.5, 0.5]])
    assert adder(cfg).learn_on_batch(batch)["loss"] == pytest.approx((1 + 9 + 0.5 * 36) / 2 / 3)


@pytest.mark.parametrize(
    ("end", "targets"),
    [("terminated", [2 + 6 / 4, 4, 4]), ("truncated", [2 + 6 / 4, 4 + 10 / 4, 4 + 10 / 2])],
)
def test_n_step_targets_bootstrap_from_the_unrolled_value_at_each_windows_end(end, targets):
    cfg = settings(1, 1, "policy.nstep=2")
    batch = drawn(cfg, counting([1, 2, 4], end), [0, 1, 2], m.nstep_reward_enhancer(cfg))
    assert adder(cfg).compute_td_error(batch) == pytest.approx(abs(np.array(targets) - [1, 3, 6]))


def test_the_online_network_chooses_the_target_values_and_both_are_rescaled():
    cfg = settings(1, 0, "policy.value_rescaling=true")
    policy = adder(cfg)
    policy.target.scale.fill_(-2.008 / 3)  # it prefers action 1, and gives action 0 h(-8)
    assert policy.compute_td_error(drawn(cfg, counting([7]), [0])) == pytest.approx([1.003 - 1], abs=1e-6)  # h(7 - 4)


def test_the_next_action_keeps_to_the_mask():
    class MaskedAdder(Adder):
        def encode(self, obs):
            return super().encode(obs["observation"])

    cfg, rows = settings(1, 0), counting([0])
    for name, mask in (("obs", [1, 1]), ("next_obs", [0, 1])):
        rows[name] = {"observation": rows[name], "action_mask": np.int8([mask])}
    space = spaces.Dict(observation=ONE_INPUT, action_mask=spaces.MultiBinary(2))
    policy = R2D2Policy(space, TWO, cfg.policy, model=MaskedAdder())
    assert policy.learn_on_batch(drawn(cfg, rows, [0]))["next_value"] == -3


def test_a_bonus_is_added_before_the_n_step_sum():
    cfg = settings(2, 1, "policy.nstep=2")
    stages = m.reward_estimator(cfg, lambda rows: 10 * rows.obs[:, 0]), m.nstep_reward_enhancer(cfg)
    steps = select(drawn(cfg, counting([1, 2, 4]), [0], *stages), np.s_[0, 1:])
    assert (steps.reward.tolist(), steps.bonus.tolist()) == ([11 + 22 / 2, 22 + 34 / 2, 34], [20, 35, 30])
    assert (steps.span.tolist(), steps.next_obs.ravel().tolist()) == ([2, 2, 1], [2, 3, 4])


def test_when_one_of_two_environments_ends_only_its_state_resets():
    cfg = settings(2, 0)
    fragment = to_arrays(run(m.StepCollector(cfg, adder(cfg), counters(cfg, 3, 9))).trajectories)
    assert fragment.state_in[..., 0].T.tolist() == [[0, 0, 1, 0], [0, 0, 1, 3]]


def gap_to_the_actor(memory, burn_in, spoil):
    """With frozen weights, how far the replayed Q-values of mid-episode sequences are from those that were acted on."""
    recording = R2D2Policy.with_updates(extra_action_out_fn=lambda policy, step, drew: {"q": drew.distribution.inputs})
    cfg = settings(6, burn_in, f"policy.model.memory={memory}", "policy.collect.steps_per_env=42")
    policy = recording(ONE_INPUT, TWO, cfg.policy, seed=0)
    envs = make_envs(cfg, env=lambda: TransformObservation(Counter(50), np.sin, spaces.Box(-1, 1, (1,))))
    batch = drawn(cfg, run(m.StepCollector(cfg, policy, envs)).trajectories, [24, 30, 36])
    batch["state_in"] = map_columns(spoil, batch.state_in)
    return (replayed_q(policy, policy.model, batch)[1][:, :6] - batch.q[:, burn_in:]).abs().max().item()


@pytest.mark.parametrize("memory", ["lstm", "gru"])
def test_replayed_values_are_the_actors_and_burn_in_repairs_a_wrong_state(memory):
    gap = partial(gap_to_the_actor, memory)
    assert max(gap(0, torch.clone), gap(24, torch.clone)) < 1e-5
    assert gap(0, torch.zeros_like) > 1e-3
    assert gap(24, torch.ones_like) < gap(0, torch.ones_like) / 2  # a new LSTM forgets slowly


def test_priorities_go_back_to_the_sequences_that_were_trained_on():
    cfg, buffer_ = settings(2, 1, "policy.learn.batch_size=4", "replay.alpha=1", "replay.beta=1"), ReplayBuffer(9)
    cfg.policy.learn.learning_rate, sampler = 0, m.replay_sampler(cfg, buffer_)
    buffer_.push(counting([0] * 4) | {"discount": np.zeros(4, np.float32)})
    run(sampler, m.trainer(cfg, adder(cfg)), steps=5)
    weights = buffer_.gather_sequences(np.array([0, 2])).weight[:, 0]
    assert weights == pytest.approx([1, (2.7 + 0.2) / (9 + 0.8)])  # errors of 1 and 3, and of 6 and 10


@pytest.mark.parametrize("memory", ["lstm", "gru"])
def test_numpy_acts_as_torch_does(memory):
    env = partial(Strict, spaces.Dict(speed=VECTOR, gear=THREE), THREE, masked=True)
    cfg = brief("r2d2", f"policy.model.memory={memory}", "policy.explore.epsilon=0.3")
    eager, compiled = (
        briefly_trained(cfg, env, compiles_acting=compiles_acting)[0] for compiles_acting in (False, True)
    )
    assert compiled.compile_plan.compiles_acting
    torch.testing.assert_close(eager.get_weights(), compiled.get_weights(), rtol=0, atol=1e-5)


@pytest.mark.learning
def test_resume_is_exact_with_uniform_replay_whole_episodes_a_reward_model_and_normalisation():
    own = "replay.prioritized=false reward_model.type=rnd policy.normalize.observations=true policy.model.memory=gru"
    own += " policy.collect.episodes=1 policy.collect.steps_per_env=4 run.env_steps=200"
    assert_stops_change_nothing("r2d2", *small("r2d2"), *own.split(), stops=(5,))


@pytest.mark.learning
def test_two_learners_end_with_the_weights_of_one(workers):
    own = *small("r2d2"), "run.env_steps=150", "policy.learn.adam_epsilon=1e-3"
    results = [treadle.train("r2d2", *own, f"run.learners={count}", progress=False) for count in (1, 2)]
    assert results[0].updates == results[1].updates > 10
    torch.testing.assert_close(
        *(treadle.load(each.run_dir).policy.get_weights() for each in results), atol=1e-5, rtol=0
    )


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("her.copies=2", "her cannot relabel sequences"),
        ("policy.model.memory=none", "policy.model.memory: should be 'lstm' or 'gru'"),
        ("policy.sequence.overlap=1", "policy.sequence.overlap: should be less than 1"),
        ("policy.noisy=true", "policy.noisy: no such setting"),
        ("replay.size=15", "replay.size is 15, too small to hold a sequence of 8 rows for each of 2"),
    ],
)
def test_settings_that_cannot_work_are_refused(setting, message):
    with pytest.raises(ConfigError, match=message):
        briefly_trained(brief("r2d2", "policy.sequence.length=8", setting), Counter)


def test_a_model_with_no_memory_and_a_batch_of_another_layout_are_refused():
    cfg = settings(2, 1, "policy.nstep=2")
    with pytest.raises(ConfigError, match="R2D2Policy needs a recurrent model.*Give Linear those"):
        R2D2Policy(VECTOR, THREE, model=nn.Linear(3, 3))
    with pytest.raises(TreadleError, match=r"trains on sequences, \[batch, 4\], but the batch's reward is \[3\]"):
        adder(cfg).learn_on_batch(counting([0] * 3))
    with pytest.raises(TreadleError, match="got one-step rewards, though policy.nstep is 2"):
        adder(cfg).learn_on_batch(drawn(cfg, counting([0] * 3), [0]))


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ("collect fold push sample train", "draws sequences.*Put nstep_reward_enhancer after the sampler"),
        ("collect push sample train", "trains on their sums.*Put nstep_reward_enhancer"),
        ("collect push sample fold train_dqn", "gets sequences.*DQNPolicy trains on single rows"),
        ("collect push_rows sample_rows train", "gets single rows.*R2D2Policy trains on sequences"),
    ],
)
def test_pipelines_that_cannot_work_are_refused(stages, message):
    cfg, of_dqn, buffer_, plain = settings(2, 1, "policy.nstep=2"), config("dqn"), ReplayBuffer(9), ReplayBuffer(9)
    policy = adder(cfg)
    made = {
        "collect": m.StepCollector(cfg, policy, counters(cfg, 3)),
        "fold": m.nstep_reward_enhancer(cfg),
        "push": m.data_pusher(cfg, buffer_),
        "sample": m.replay_sampler(cfg, buffer_),
        "train": m.trainer(cfg, policy),
        "push_rows": m.data_pusher(of_dqn, plain),
        "sample_rows": m.replay_sampler(of_dqn, plain),
        "train_dqn": m.trainer(of_dqn, DQNPolicy(ONE_INPUT, TWO)),
    }
    with pytest.raises(WiringError, match=f"(?s){message}"):
        run(*map(made.get, stages.split()))
