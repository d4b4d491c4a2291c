import subprocess
import sys

import numpy as np
import pytest
import torch

from engine import TreadleError, make_batch, replace_columns
from engine.data.batch import to_arrays, to_tensors


def test_a_batch_is_a_treetensor_that_indexes_and_keeps_its_order():
    batch = make_batch({"reward": [1.0, 2.0], "obs": {"b": np.arange(2), "a": torch.ones(2)}})
    assert type(batch).__module__ == "treetensor.torch.tensor"
    assert list(to_arrays(batch)) == ["reward", "obs"]
    assert batch[1:].obs.b.tolist() == [1]


def test_users_keys_do_not_hide_the_trees_methods():
    obs = {"values": np.ones(1), "values_": np.zeros(1), "items": np.ones(1), "clone": np.ones(1)}
    batch = replace_columns(make_batch({"obs": obs}), reward=np.ones(1))
    assert [value.tolist() for value in batch.obs.values()] == [[1], [0], [1], [1]]
    assert batch.obs.clone().items_.tolist() == [1]
    assert {key: value.tolist() for key, value in to_arrays(batch).obs.items()} == {k: list(v) for k, v in obs.items()}


def test_replacing_a_column_leaves_the_old_batch_alone():
    old = make_batch({"reward": [1.0]})
    assert (replace_columns(old, reward=old.reward + 1).reward.item(), old.reward.item()) == (2, 1)


def test_a_missing_column_is_named():
    with pytest.raises(TreadleError, match="no column 'rewards'. Did you mean 'reward'"):
        _ = to_tensors(make_batch({"reward": [1.0]})).rewards


def test_importing_warns_of_nothing():
    command = [sys.executable, "-c", "from engine import make_batch"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stderr == ""
