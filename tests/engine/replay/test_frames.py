"""Replay keeps each frame of a stack once, and gives back the very stacks that went in."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

from engine import ReplayBuffer
from engine.data.batch import to_arrays
from engine.data.columns import Columns, leaves, map_columns
from engine.replay import frames
from tests.platforms.needs import needs_linux
from tests.roles.forking import CONTEXT


def fragments(side=24, channels_last=False, envs=2, steps=7, episode=50, in_dict=False):
    """Each step's reward is its number in its environment, and `seen` has its stacks."""
    rng, seen, count = np.random.default_rng(0), {}, 0

    def frame():
        return rng.integers(256, size=(side, side), dtype=np.uint8)

    def shown(stacks):
        stacks = np.moveaxis(stacks, 2, -1) if channels_last else stacks
        return Columns(pixels=stacks, corner=stacks[..., 0, 0, 0].copy()) if in_dict else stacks

    stacks = [[frame()] * 4 for _ in range(envs)]
    while True:
        obs, next_obs = np.zeros((2, steps, envs, 4, side, side), np.uint8)
        numbers = count + np.arange(steps * envs).reshape(steps, envs)
        ends = (numbers // envs + 1) % episode == 0
        for time, env in np.ndindex(steps, envs):
            obs[time, env], next_obs[time, env] = stacks[env], later = stacks[env], [*stacks[env][1:], frame()]
            stacks[env] = [frame()] * 4 if ends[time, env] else later
        rows = Columns(obs=shown(obs), next_obs=shown(next_obs), reward=numbers, terminated=ends, truncated=ends)
        for place in np.ndindex(steps, envs):
            seen[numbers[place]] = map_columns(lambda column, place=place: column[place], rows)
        count += steps * envs
        yield rows, seen


def assert_as_pushed(buffer_, seen, length=None, device=None):
    rows = to_arrays(buffer_.gather(buffer_.draw(200, np.random.default_rng(0)), length, device=device))
    for place in np.ndindex(rows["reward"].shape):
        got = dict(leaves(rows))
        assert all(np.array_equal(got[path][place], part) for path, part in leaves(seen[rows["reward"][place]]))


@pytest.mark.parametrize("device", [None, torch.device("cpu")], ids=["host", "mirror"])
@pytest.mark.parametrize("form", [{}, {"channels_last": True}, {"in_dict": True, "episode": 3}, {"steps": 70}])
def test_stacks_come_back_whole_after_many_laps_and_a_reload(form, device):
    buffer_, source = ReplayBuffer(60), fragments(**form)
    for push in range(20):
        rows, seen = next(source)
        buffer_.push(rows)
        if push == 12:
            state, buffer_ = buffer_.state_dict(), ReplayBuffer(60)
            buffer_.load_state_dict(state)
        if push % 4 == 0:
            assert_as_pushed(buffer_, seen, length=3 if push % 8 else None, device=device)
    assert_as_pushed(buffer_, seen, device=device)


def test_frames_with_one_checksum_stay_apart(monkeypatch):
    monkeypatch.setattr(frames, "crc32", lambda frame: 0)
    buffer_, source = ReplayBuffer(30), fragments()
    for _ in range(5):
        rows, seen = next(source)
        buffer_.push(rows)
    assert_as_pushed(buffer_, seen)


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_transition_takes_little_more_than_one_frame(channels_last):
    buffer_, source = ReplayBuffer(1000), fragments(side=84, channels_last=channels_last, episode=200)
    for _ in range(200):
        rows, seen = next(source)
        buffer_.push(rows)
        seen.clear()
    assert 1 < buffer_.nbytes / len(buffer_) / (84 * 84) < 1.15


def report_peak(to, stacked, device):
    """How many times the size of its 40 MB of frames a replay takes at most, as it fills and outgrows that."""

    def status(name):
        return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    def filled(size):
        buffer_, source = ReplayBuffer(size), fragments(side=200 if stacked else 100, steps=2, episode=10)
        buffer_.keep_on(device) if device else None
        for _ in range(size // 3):
            rows, seen = next(source)
            seen.clear()
            flat = {name: rows[name].reshape(2, 2, -1) for name in ("obs", "next_obs")}
            buffer_.push(rows if stacked else Columns(rows, **flat))
        return buffer_

    filled(12)  # which loads the compiled kernels
    before = status("VmRSS")
    buffer_ = filled(1000)
    to.send((status("VmHWM") - before) / buffer_.nbytes)


@needs_linux
@pytest.mark.parametrize(
    ("stacked", "device"),
    [(True, None), (False, None), pytest.param(True, torch.device("cpu"), marks=pytest.mark.learning)],
)
def test_a_replay_that_grows_is_never_held_twice(workers, stacked, device):
    ours, theirs = CONTEXT.Pipe()
    process = CONTEXT.Process(target=report_peak, args=(theirs, stacked, device))
    process.start()
    theirs.close()
    peak, copies = ours.recv(), 2 if device else 1  # the host keeps its own beside a device's
    process.join()
    assert copies - 0.3 < peak < copies + 0.4
