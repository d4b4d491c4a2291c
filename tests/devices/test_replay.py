"""Replay, n-step and HER on a device. They only move values, so the results are the host's on any device."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces

import treadle
from engine import ConfigError, Context, ReplayBuffer, Task, TensorEnv, checkpoint, make_batch
from engine.data.batch import to_tensors
from engine.data.columns import Columns, leaves, map_columns, select
from engine.data.transfers import is_on_device, to_host
from engine.devices import choose_device
from engine.replay import device_cache
from engine.runner.context import peek
from middleware import HerRewardModel, data_pusher, her_data_enhancer, nstep_reward_enhancer, replay_sampler
from tests.devices.runs import assert_trains_as_on_the_cpu, brief
from tests.devices.traffic import Crossings, Traffic, crossings_of
from tests.engine.replay.test_frames import assert_as_pushed
from tests.engine.replay.test_frames import fragments as stacked_fragments
from tests.helpers import config
from tests.middleware.sample.goal_line import EndingLine, walk
from tests.middleware.sample.test_goal_functions import Tiring, collected_and_drawn

WIDTH = 300  # of an observation, so that one which crosses shows among the flags


def fragments(count, steps=6, envs=3, ending=0.2, width=WIDTH):
    """Episodes end at random, and some are followed by an invalid row, as in a vector environment that resets late."""
    rng = np.random.default_rng(0)
    seen = rng.integers(2**16, size=(count * steps + 1, envs, width), dtype=np.uint16)
    ends = rng.random((count * steps, envs)) < ending
    finals = np.where(ends[..., None], seen[1:] ^ 1, seen[1:])
    valid = ~(np.roll(ends, 1, 0) & (rng.random(ends.shape) < 0.3))
    seen[1:][rng.random(ends.shape) < 0.05] ^= 2  # a break that no flag announces
    rows = Columns(
        obs=Columns(depth=seen[:-1], place=seen[:-1, :, 0].astype(np.float32)),
        next_obs=Columns(depth=finals, place=finals[..., 0].astype(np.float32)),
        action=rng.random((*ends.shape, 2), np.float32),
        reward=rng.random(ends.shape, np.float32),
        terminated=ends & valid,
        truncated=ends & False,
        discount=np.float32(0.5) * ~ends,
        valid=valid,
    )
    return [select(rows, slice(start, start + steps)) for start in range(0, len(ends), steps)]


def moved(fragment, device):
    return make_batch(map_columns(lambda column: column.to(device), to_tensors(fragment)))


def kept_on(device, size):
    buffer_ = ReplayBuffer(size)
    buffer_.keep_on(choose_device(device))
    return buffer_


def assert_same(got, expected):
    got, expected = (dict(leaves(to_host(each))) for each in (got, expected))
    assert got.keys() == expected.keys()
    for path, column in expected.items():
        np.testing.assert_array_equal(got[path], column, err_msg=str(path))


def assert_holds_the_same(there, here):
    slots = here.draw(60, np.random.default_rng(0))
    assert_same(there.gather(slots, 3, device=there.device), here.gather(slots, 3))


@pytest.fixture
def no_headroom(monkeypatch):
    monkeypatch.setattr(device_cache, "_HEADROOM_BYTES", 0)


@pytest.mark.parametrize("arrive", ["on the host", "on the device", "in turns"])
@pytest.mark.parametrize("size", [10, 50])  # a push goes right round the smaller
def test_it_holds_what_the_host_would_through_laps_growth_and_checkpoints(device, arrive, size, no_headroom, tmp_path):
    here, there = ReplayBuffer(size), kept_on(device, size)
    for number, fragment in enumerate(fragments(8, ending=0.4)):
        here.push(fragment)
        crosses = arrive == "on the host" or (arrive == "in turns" and number % 2)
        there.push(fragment if crosses else moved(fragment, device))
        assert_holds_the_same(there, here)
        if number in (2, 3, 6):
            saved = checkpoint.load(checkpoint.save(tmp_path, number, there.state_dict()))
            on_host, there = ReplayBuffer(size), there if number == 2 else kept_on(device, size)
            for each in [on_host] if number == 2 else [on_host, there]:
                each.load_state_dict(saved)
                assert_holds_the_same(each, here)
    assert_same(*(each.sample(40, np.random.default_rng(0)) for each in (there, here)))


@pytest.mark.parametrize("form", [{}, {"channels_last": True}, {"in_dict": True, "episode": 3}])
def test_stacks_that_share_frames_come_back_whole(device, form, no_headroom):
    buffer_, source = kept_on(device, 40), stacked_fragments(**form)
    for push in range(8):
        rows, seen = next(source)
        buffer_.push(moved(rows, device) if push == 6 else rows)
    assert_as_pushed(buffer_, seen, length=3, device=buffer_.device)


def test_a_push_crosses_no_more_than_it_must(device):
    buffer_, (first, second, third) = kept_on(device, 50), fragments(3)
    buffer_.push(first)
    from_host = crossings_of(lambda: buffer_.push(second))
    assert (from_host.uploads, from_host.waits) == (1, 0)
    third = moved(third, device)
    from_device = crossings_of(lambda: buffer_.push(third))
    assert (from_device.uploads, from_device.waits) == (2, 1)
    assert from_device.bytes_down < 2 * WIDTH
    assert crossings_of(buffer_.state_dict).bytes_down > 10 * WIDTH
    assert crossings_of(buffer_.state_dict) == Crossings()


class Allocations(Traffic):
    """Notes the size of each tensor that is made on the device."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(operation, types, args, kwargs)
        if is_on_device(result) and not (operation.is_view or operation._schema.is_mutable):
            self.sizes.append(result.nbytes)
        return result


def test_uint16_is_stored_at_its_own_width_and_growth_copies_nothing(device, no_headroom):
    buffer_, whole = kept_on(device, 1000), 1000 * WIDTH * 2
    first, *later = (moved(each, device) for each in fragments(12, steps=10, ending=1))
    with Allocations() as at_first:
        buffer_.push(first)
    with Allocations() as growing:
        for fragment in later:
            buffer_.push(fragment)
    assert whole < max(at_first.sizes) < 1.05 * whole
    assert buffer_.rings.places > 1200
    assert max(growing.sizes) < 0.2 * whole
    assert growing.crossings.bytes_down < 0.02 * whole


def test_a_replay_that_the_device_has_no_room_for_is_refused_at_the_first_push(graph_device):
    gpu, (fragment,) = torch.get_device_module(graph_device), fragments(1)
    torch.cuda.empty_cache()  # or what earlier tests have freed would do
    gpu.set_per_process_memory_fraction(1e8 / gpu.mem_get_info()[1])
    try:
        with pytest.raises(ConfigError, match=r"needs 0\.6 GB on .* Set replay\.device=cpu"):
            kept_on(graph_device, 10**6).push(fragment)
    finally:
        gpu.set_per_process_memory_fraction(1.0)


def drawn(device, stages_of, pushed, *settings, preset="dqn"):
    """Two iterations of the stages. Gives the second's batch as the trainer would take it, and what crossed."""
    cfg, buffer_ = config(preset, "policy.learn.batch_size=16", f"run.device={device}", *settings), ReplayBuffer(60)
    with Task().start(cfg):
        stages, ctx = stages_of(cfg, buffer_), Context()
        for fragment in pushed:
            buffer_.push(fragment)
        for _ in range(2):
            with Traffic() as traffic:
                for each in stages:
                    each(ctx)
    return peek(ctx, "train_data"), traffic.crossings, ctx


def sampling(cfg, buffer_):
    return [replay_sampler(cfg, buffer_), *[nstep_reward_enhancer(cfg)] * (cfg.policy.nstep > 1)]


@pytest.mark.parametrize(
    ("preset", "settings", "uploads"),
    [
        ("dqn", [], 1),
        ("dqn", ["replay.prioritized=true"], 1),
        ("dqn", ["replay.prioritized=true", "policy.nstep=3"], 2),
        ("r2d2", ["policy.nstep=3", "policy.sequence={length: 4, burn_in: 2}"], 1),
    ],
)
def test_a_draw_uploads_row_numbers_and_downloads_nothing(device, preset, settings, uploads):
    there, crossings, ctx = drawn(device, sampling, fragments(3), *settings, preset=preset)
    assert (crossings.uploads, crossings.waits) == (uploads, 0)
    assert all(map(is_on_device, (there.obs.depth, there.next_obs.place, there.action)))
    assert_same(there, drawn("cpu", sampling, fragments(3), *settings, preset=preset)[0])
    on_host = {path[0] for path, column in leaves(to_tensors(ctx.train_data)) if column.is_cpu}
    assert on_host <= {"row_id"}  # as a user's stage finds it


def test_replay_device_keeps_it_on_the_host(device):
    pushed = [moved(each, device) for each in fragments(3)]
    batch, crossings, _ = drawn(device, sampling, pushed, "replay.device=cpu")
    assert (crossings, batch.obs.depth.dtype) == (Crossings(), np.uint16)
    assert_same(batch, drawn("cpu", sampling, fragments(3))[0])


def test_fresh_fragments_are_folded_and_stored_without_their_observations_crossing(device):
    def stored(device):
        cfg, buffer_ = config("dqn", "policy.nstep=3", f"run.device={device}"), ReplayBuffer(60)
        with Task().start(cfg):
            fold, push, _ = nstep_reward_enhancer(cfg), data_pusher(cfg, buffer_), replay_sampler(cfg, buffer_)
            for number, fragment in enumerate(fragments(4)):
                ctx = Context(trajectories=moved(fragment, device))
                with Traffic() as traffic:
                    fold(ctx)
                    push(ctx)
                if number == 1:
                    fold.load_state_dict(fold.state_dict())
        return buffer_, traffic.crossings

    (there, crossings), (here, _) = stored(device), stored("cpu")
    assert_holds_the_same(there, here)
    assert (crossings.waits, crossings.bytes_down < 2 * WIDTH) == (2, True)


class TensorLine(EndingLine):
    def compute_reward(self, achieved, goal, info):
        assert achieved.device == goal.device == self.device
        return (achieved == goal).all(dim=-1).float() - 1


@pytest.mark.parametrize("nstep", [1, 3])
@pytest.mark.parametrize(
    ("kind", "place", "uploads", "waits"),
    [("numpy", "null", 1, 0), ("tensor", "null", 1, 1), ("tensor", "cpu", 1, 1), ("cpu tensor", "cpu", 0, 0)],
)
def test_her_relabels_as_on_the_host_and_no_stored_goal_crosses_from_a_device(
    device, kind, place, uploads, waits, nstep
):
    def relabelling(env):
        envs = SimpleNamespace(own_observation_space=env.observation_space, attribute=lambda name: getattr(env, name))
        envs.device = getattr(env, "device", None)
        return lambda cfg, buffer_: [her_data_enhancer(cfg, buffer_, HerRewardModel(cfg, envs))]

    env = EndingLine() if kind == "numpy" else TensorLine()
    if kind != "numpy":
        env.device = choose_device(device if kind == "tensor" else "cpu")
    walks = [walk([1, 2, 3, 2, 4, 5], 5, "terminated"), walk([7, 8, 9, 8, 7], 1, "truncated")] * 2
    pushed = [moved(each, device) for each in walks] if kind == "tensor" else walks
    settings = ["her.strategy=episode", f"policy.nstep={nstep}"]
    there, crossings, _ = drawn(device, relabelling(env), pushed, *settings, f"replay.device={place}")
    here = drawn("cpu", relabelling(EndingLine()), walks, *settings)[0]
    assert_same(there, here)
    assert len(np.unique(here.obs.desired_goal)) > 4
    assert is_on_device(there.obs.desired_goal) == (place == "null")
    assert (crossings.uploads, crossings.waits) == (uploads, waits)


@pytest.mark.parametrize("settings", ["policy.nstep=3 replay.prioritized=true", "replay.device=cpu"])
def test_a_run_trains_as_on_the_cpu(device, settings):
    assert_trains_as_on_the_cpu(device, *brief("dqn"), *settings.split())


@pytest.mark.parametrize("preset", ["dqn", "bc"])
def test_replay_device_may_change_as_a_run_resumes(device, preset):
    settings = [*brief(preset), f"run.device={device}"]
    first = treadle.train(*settings, progress=False)
    more = f"run.env_steps={first.env_steps + 26}"
    assert treadle.train(None, "replay.device=cpu", more, resume=first.run_dir, progress=False).updates > first.updates


class Ranger(TensorEnv):
    """It observes dtypes that a device does not work in."""

    observation_space = spaces.Dict(depth=spaces.Box(0, 65_535, (2,), np.uint16), time=spaces.Box(0, 9, (1,), float))
    action_space, max_episode_steps = spaces.Discrete(2), 7

    def reset(self, n):
        return torch.zeros(n, 1)

    def step(self, state, action):
        return state + 1, action.float(), state[:, 0] < 0

    def observe(self, state):
        return {"depth": (65_535 - state).repeat(1, 2).int(), "time": state}


class HybridRanger(Ranger):
    action_space = spaces.Tuple([spaces.Discrete(2), spaces.Box(-1, 1, (1,))])

    def step(self, state, action):
        return super().step(state, action[0] * action[1][:, 0])


@pytest.mark.parametrize(("preset", "logged"), [("sil", "sil"), ("mbpo", "mbpo"), ("td3-vae", "vae")])
def test_the_enhancers_take_a_tensor_environments_fragments(device, preset, logged):
    settings = [*brief(preset), "env.type=tensor", f"run.device={device}", "run.env_steps=104"]
    settings += [f"env.id={__name__}:HybridRanger", "policy.normalize.observations=true"] * (preset == "td3-vae")
    settings += ["policy.learn.updates_per_step=0.05"] * (preset != "sil")
    assert f"{logged}/loss" in Path(treadle.train(*settings, progress=False).run_dir, "metrics.jsonl").read_text()


def assert_stores_the_spaces_dtypes(*devices):
    """A run begins on the first device, and resumes on each of the others."""
    settings = [*brief("dqn"), "env.type=tensor", f"env.id={__name__}:Ranger", "policy.learn.updates_per_step=0.05"]
    result = treadle.train(*settings, f"run.device={devices[0]}", "run.env_steps=78", progress=False)
    for more in devices[1:]:
        longer = f"run.env_steps={result.env_steps + 26}"
        result = treadle.train(None, f"run.device={more}", longer, resume=result.run_dir, progress=False)
    buffer_ = ReplayBuffer(150)
    buffer_.load_state_dict(checkpoint.load(checkpoint.latest(Path(result.run_dir)))["parts"]["replay"])
    obs = buffer_.gather(buffer_.draw(500, np.random.default_rng(0))).obs
    assert (len(buffer_), obs.depth.dtype, obs.time.dtype) == (result.env_steps, np.uint16, np.float64)
    assert set(obs.time[:, 0]) == set(range(7))
    np.testing.assert_array_equal(obs.depth, (65_535 - obs.time).repeat(2, 1))


def test_a_tensor_environments_observations_are_stored_in_their_own_dtypes_on_any_device(device):
    assert_stores_the_spaces_dtypes(device, "cpu", device)


def test_her_reads_each_rows_info_from_a_replay_on_the_device(device):
    batch = collected_and_drawn(Tiring, f"run.device={device}", "policy.nstep=2")
    assert batch.reward.tolist() == [-21.5, -36, -30, -21.5, -36.5, -31]
