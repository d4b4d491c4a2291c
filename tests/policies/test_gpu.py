"""The GPU path. All but CUDA's own capture runs on a CPU: torch's `meta` device stands in to show what would cross."""

import pytest
import torch

import treadle
from engine import Context
from engine.data.batch import make_batch
from engine.runner.task import task
from middleware import nstep_reward_enhancer, replay
from policies import SimpleQPolicy
from policies.execution import graph
from policies.execution.native.recording import NoPeeking
from policies.simple_q import simple_q_loss
from tests.policies.batches import THREE, VECTOR, random_batch
from tests.policies.test_tuned_path import CASES, count, pair

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def replays(monkeypatch):
    """Like a graph, the stand-in does nothing as it is captured, and then gives its results in the same tensors."""
    calls = []

    def capture(run):
        outputs = {}

        def replay():
            calls.append(1)
            for name, result in run().items():
                outputs.setdefault(name, result).copy_(result)
            return outputs

        return replay

    monkeypatch.setattr(graph, "capture", capture)
    monkeypatch.setattr(graph, "warm_up", lambda run: run())
    return calls


def twin(policy, **how):
    return type(policy)(policy.observation_space, policy.action_space, policy.cfg.model_dump(), seed=0, **how)


def assert_learn_alike(eager, graphed, tolerance):
    earlier = []
    for step in range(12):
        batch = random_batch(eager, seed=step)
        graphed.rng.bit_generator.state = eager.rng.bit_generator.state
        for policy in (eager, graphed):
            count(policy, step)
            policy.advance(100 * step)
        earlier.append([policy.learn_on_batch(batch) for policy in (eager, graphed)])
    for stats in earlier:  # a later update must not have overwritten an earlier one's priorities
        torch.testing.assert_close(*stats, rtol=50 * tolerance, atol=tolerance)
    torch.testing.assert_close(eager.get_weights(), graphed.get_weights(), rtol=0, atol=tolerance)


@pytest.mark.parametrize("case", ["ppo", "dqn", "td3", "sac"])
def test_each_batch_is_learned_from_once_through_warm_up_and_replay(case, replays):
    eager, graphed = pair(case)
    graphed.tuning.on_gpu = True
    assert_learn_alike(eager, graphed, tolerance=0)
    assert len(replays) == (6 if case == "td3" else 9)  # TD3 has a graph with its actor's phase, and one without


@pytest.mark.parametrize("case", CASES)
def test_no_built_in_update_reads_a_value_or_crosses_from_the_host(case):
    eager, _ = pair(case)
    policy = twin(eager, device="meta", compile=False)
    batch = policy._rows(random_batch(eager))
    with NoPeeking(), graph.Watch() as watch:
        policy._updater._update(tuple(policy.optimizers), batch)
    assert watch.obstacle is None


@pytest.mark.parametrize("crossing", [lambda x: x + torch.ones(2).to(x.device), lambda x: x[torch.arange(1)]])
def test_a_crossing_is_noticed(crossing):
    with graph.Watch() as watch:
        crossing(torch.ones(2, device="meta"))
    assert "between the host and the device" in watch.obstacle


def test_a_loss_that_reads_a_value_goes_on_eagerly_and_says_so(replays, said):
    def peeking(policy, batch):
        return simple_q_loss(policy, batch).value * batch.weight.mean().item()

    with task.start({"seed": 0}):
        policy = SimpleQPolicy.with_updates(loss_fn=peeking, compile=True)(VECTOR, THREE, seed=0)
    policy.tuning.on_gpu = True
    assert_learn_alike(twin(policy, compile=False), policy, tolerance=0)
    assert (replays, said("turns a tensor into a Python number")) == ([], [True])


def test_rebound_weights_are_captured_again(replays):
    _, policy = pair("simple-q")
    policy.tuning.on_gpu, batch = True, random_batch(policy)
    for step in range(10):
        if step == 5:
            weight = next(policy.model.parameters())
            weight.data = weight.data.clone()
        policy.learn_on_batch(batch)
    assert len(replays) == 4


SHORT = {"run.env_steps": 400, "policy.learn.warmup_steps": 100, "eval.episodes": 1, "replay.size": 200}


@pytest.mark.parametrize(("preset", "more"), [("dqn", {"policy.nstep": 3, "replay.prioritized": True}), ("r2d2", {})])
def test_drawing_from_the_devices_copy_of_replay_changes_nothing(preset, more, monkeypatch, tmp_path):
    settings = {**SHORT, "replay.size": 350, **more}
    usual = treadle.train(preset, out=tmp_path / "host", **settings)
    monkeypatch.setattr(replay, "replay_device", torch.device)
    mirrored = treadle.train(preset, out=tmp_path / "mirror", **settings)
    assert usual.updates > 0
    assert mirrored.weights_sha256 == usual.weights_sha256


def test_the_n_step_fold_leaves_observations_on_their_device():
    obs, flags = torch.zeros(5, 3, 4, device="meta"), torch.zeros(5, 3, dtype=torch.bool)
    rows = {"obs": obs, "next_obs": obs, "reward": torch.ones(5, 3), "terminated": flags, "truncated": flags}
    ctx = Context(train_data=make_batch(rows))
    nstep_reward_enhancer({"policy": {"nstep": 3, "discount_factor": 0.5}})(ctx)
    assert (ctx.train_data.next_obs.is_meta, ctx.train_data.next_obs.shape) == (True, (5, 4))
    assert ctx.train_data.reward.tolist() == [1.75] * 5


@needs_gpu
@pytest.mark.parametrize("case", CASES)
def test_a_cuda_graph_learns_as_the_cpu_does(case):
    eager, _ = pair(case)
    assert_learn_alike(eager, twin(eager, device="cuda", compile=True), tolerance=2e-4)


@needs_gpu
@pytest.mark.parametrize("preset", ["dqn", "sac", "td3"])
def test_a_run_on_a_gpu_trains(preset, tmp_path):
    assert (
        treadle.train(
            preset, out=tmp_path / "run", **{**SHORT, "replay.size": 400, "run.device": "cuda", "run.compile": True}
        ).updates
        > 3
    )
