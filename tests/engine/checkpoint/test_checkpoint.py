import json
from collections import Counter, defaultdict, deque

import numpy as np
import pytest
import torch

from engine import TreadleError, checkpoint


def test_state_comes_back_as_it_was(tmp_path):
    grid = np.arange(6, dtype=np.uint8).reshape(2, 3)
    shared = torch.arange(4.0)
    plain = {"text": "é", "pair": (1, None), 3: [True, 2**100], "$tensor": "not a tag", "top": float("inf")}
    state = {"plain": plain, "transposed": grid.T, "a/b": shared, "a": {"b": shared[1:]}, "one": np.array(2.5)}
    loaded = checkpoint.load(checkpoint.save(tmp_path, 1, state))
    assert loaded["plain"] == plain
    assert (loaded["transposed"].tolist(), loaded["transposed"].dtype) == (grid.T.tolist(), np.uint8)
    assert (loaded["a/b"].tolist(), loaded["a"]["b"].tolist(), loaded["one"].shape) == ([0, 1, 2, 3], [1, 2, 3], ())


def test_collections_keep_their_habits(tmp_path):
    state = [Counter("aab"), defaultdict(list, {(1, 2): [3]}), deque([1, 2], 2)]
    counts, lists, latest = checkpoint.load(checkpoint.save(tmp_path, 1, state))
    assert (counts["a"], counts["z"], lists[1, 2], lists["new"], latest, latest.maxlen) == (2, 0, [3], [], state[2], 2)
    with pytest.raises(TreadleError, match="a defaultdict"):
        checkpoint.save(tmp_path, 2, defaultdict(lambda: 5))


def test_a_failed_write_leaves_the_previous_checkpoint_as_the_latest(tmp_path, monkeypatch):
    good = checkpoint.save(tmp_path, 1, {"x": 1})

    def full_disk(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        checkpoint.save(tmp_path, 2, {"x": 2})
    assert list(good.parent.iterdir()) == [good] == [checkpoint.latest(tmp_path)]


def test_damage_and_unknown_versions_are_named(tmp_path):
    folder = checkpoint.save(tmp_path, 1, {"x": torch.ones(4)})
    tensors, state = folder / "tensors.safetensors", folder / "state.json"
    tensors.write_bytes(tensors.read_bytes()[:-1] + b"\0")
    with pytest.raises(TreadleError, match="damaged: tensors.safetensors does not match"):
        checkpoint.load(folder)
    state.write_text(json.dumps({"format_version": 99}))
    with pytest.raises(TreadleError, match="format version 99"):
        checkpoint.load(folder)
