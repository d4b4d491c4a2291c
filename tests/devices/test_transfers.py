import numpy as np
import pytest
import torch

from engine import ConfigError, make_batch
from engine.data.columns import leaves
from engine.data.transfers import join_rows, opened, take_rows, to_device, to_host
from engine.devices import choose_device, widest_float
from tests.devices.traffic import Traffic

COLUMNS = {
    "flag": np.array([True, False, True]),
    "obs": {"depth": np.uint16([1, 40_000, 65_535]), "pixels": np.arange(9, dtype=np.uint8).reshape(3, 3).T},
    "wide": np.array([0.5, 1.5, -2.0]),
    "action": np.array([-1, 2**40, 3]),
    "empty": np.zeros((3, 0), np.float32),
}


def as_lists(columns):
    return {path: column.tolist() for path, column in leaves(columns)}


def test_columns_of_any_dtype_cross_together_and_keep_their_values(device):
    with Traffic() as traffic:
        there = to_device(make_batch(COLUMNS), choose_device(device))
        back = to_host(there)
    assert (traffic.crossings.uploads, traffic.crossings.waits) == (1, 1)
    assert {column.device.type for _, column in leaves(there)} == {device}
    assert as_lists(back) == as_lists(COLUMNS)
    assert all(column.flags.aligned for _, column in leaves(back))


def test_rows_are_taken_and_joined_where_they_lie(device):
    mixed = opened({**COLUMNS, "obs": to_device(COLUMNS["obs"], choose_device(device))})
    with Traffic() as traffic:
        taken = take_rows(mixed, np.array([2, 1]))
    assert (traffic.crossings.uploads, traffic.crossings.waits) == (1, 0)
    assert (taken.obs.depth.tolist(), type(taken.wide)) == ([65_535, 40_000], np.ndarray)
    joined = join_rows([COLUMNS, taken])
    assert (joined.wide.tolist(), joined.wide.device.type) == ([0.5, 1.5, -2, -2, 1.5], device)


def test_float64_is_narrowed_for_a_device_that_has_none(mps):
    device = choose_device(mps)
    assert to_device(COLUMNS, device).wide.dtype is to_device(COLUMNS["wide"], device).dtype is torch.float32
    assert (widest_float(device), widest_float(torch.device("cpu"))) == (torch.float32, torch.float64)


def test_auto_takes_the_accelerator(device):
    assert choose_device("auto").type == device


@pytest.mark.parametrize("name", ["gpu", "cuda:99", "hpu", "xla"])
def test_a_device_that_is_not_there_is_refused_in_a_sentence(name):
    with pytest.raises(ConfigError, match=f"^run.device: cannot use '{name}' .{{1,400}}$"):
        choose_device(name)
