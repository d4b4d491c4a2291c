import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from engine import ConfigError, ReplayBuffer, TreadleError, checkpoint
from engine.checkpoint import store
from engine.data.batch import to_arrays
from engine.data.columns import leaves


def pushes(rng, envs, width):
    """Endless fragments of any length, whose episodes end at random."""
    obs = rng.integers(255, size=(1, envs, width), dtype=np.uint8)
    steps = yield
    while True:
        following = rng.integers(255, size=(steps, envs, width), dtype=np.uint8)
        before, obs = np.concatenate([obs, following[:-1]]), following[-1:]
        ends = rng.random((steps, envs)) < 0.05
        columns = {"terminated": ends, "truncated": ends & False, "reward": rng.random((steps, envs), np.float32)}
        steps = yield {"obs": {"pixels": before}, "next_obs": {"pixels": following}, **columns}


def fragments(envs, width):
    source = pushes(np.random.default_rng(0), envs, width)
    next(source)
    return source.send


@settings(max_examples=25, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(st.integers(20, 200), st.integers(1, 3), st.lists(st.integers(1, 40), min_size=2, max_size=8), st.booleans())
def test_a_replay_that_is_saved_and_loaded_after_each_push_stays_the_same(
    tmp_path_factory, monkeypatch, size, envs, lengths, prioritized
):
    monkeypatch.setattr("engine.data.blocks._SMALLEST", 96)
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    folder, fragment = tmp_path_factory.mktemp("run"), fragments(envs, 8)
    steady, saved = ReplayBuffer(size), ReplayBuffer(size)
    for number, steps in enumerate(lengths):
        rows, drawn = fragment(steps), []
        for buffer_ in (steady, saved):
            if prioritized:
                buffer_.prioritize(0.6)
            buffer_.push(rows)
        written = checkpoint.save(folder, number, saved.state_dict())
        store.prune(folder, keep=1)
        loaded = ReplayBuffer(size)
        loaded.load_state_dict(checkpoint.load(written))
        saved = loaded if number % 2 else saved  # a save may follow a save, or a load
        for buffer_ in (steady, loaded, *[saved] * (saved is not loaded)):
            batch = to_arrays(buffer_.sample(4 * size, np.random.default_rng(number), length=4))
            drawn.append({path: column.tolist() for path, column in leaves(batch)})
            if prioritized:
                buffer_.update_priorities(batch["row_id"][:9, 0], batch["reward"][:9, 0])
        assert drawn[0] == drawn[1]


def test_a_save_writes_what_changed_and_nothing_for_empty_rows(tmp_path):
    def save(number):
        before = set(tmp_path.rglob("*.*"))
        checkpoint.save(tmp_path, number, buffer_.state_dict())
        return sum(path.stat().st_size for path in set(tmp_path.rglob("*.*")) - before)

    buffer_, fragment = ReplayBuffer(40_000), fragments(1, 1000)
    buffer_.push(fragment(10_000))
    assert 10e6 < save(0) < 14e6  # of 41 MB
    buffer_.push(fragment(100))
    assert save(1) < 2e6
    buffer_ = ReplayBuffer(40_000)
    buffer_.load_state_dict(checkpoint.load(checkpoint.latest(tmp_path)))
    buffer_.push(fragment(100))
    assert save(2) < 2e6


def test_an_index_that_points_outside_the_replay_is_refused():
    buffer_ = ReplayBuffer(10)
    buffer_.push(fragments(1, 1)(5))
    state = buffer_.state_dict()
    state["rings"]["successor"][0] = 10**6
    with pytest.raises(TreadleError, match="not one that Treadle wrote"):
        ReplayBuffer(10).load_state_dict(state)


def test_a_replay_that_cannot_fit_in_memory_is_refused_with_its_size():
    with pytest.raises(ConfigError, match=r"1,000,000,000, which would take 28,258\.0 GB \(28,258 bytes a transition"):
        ReplayBuffer(10**9).push(fragments(1, 84 * 84 * 4)(2))
    with pytest.raises(ConfigError, match="would take over 76,000.0 GB"):
        ReplayBuffer(10**12).prioritize(0.6)


def test_a_save_of_many_environments_writes_what_changed_and_later_takes_fewer_files(tmp_path, monkeypatch):
    def save(number):
        before = set(tmp_path.rglob("*.*"))
        checkpoint.save(tmp_path, number, buffer_.state_dict())
        return [path.stat().st_size for path in set(tmp_path.rglob("*.*")) - before]

    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    buffer_, fragment = ReplayBuffer(64_000), fragments(64, 1000)
    for number in range(2):
        buffer_.push(fragment(16))
        assert 1e6 < sum(save(number)) < 8e6  # 1 MB of rows, in a replay of 66
    buffer_.push(fragment(500))
    assert len(save(2)) < 200
    loaded = ReplayBuffer(64_000)
    loaded.load_state_dict(checkpoint.load(checkpoint.latest(tmp_path)))
    slots = buffer_.draw(5000, np.random.default_rng(0))
    np.testing.assert_equal(dict(leaves(loaded.gather(slots))), dict(leaves(buffer_.gather(slots))))
