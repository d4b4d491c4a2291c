"""The rules that the stand-in keeps. With `--device cuda` these show that they are CUDA's own."""

import numpy as np
import pytest
import torch

from engine.devices import choose_device, seeded_draws
from tests.devices.traffic import Crossings, crossings_of


def test_tensors_hold_real_values_and_gradients(device):
    weight = torch.tensor([1.0, 2.0], device=device, requires_grad=True)
    (gradient,) = torch.autograd.grad((weight.square() * torch.arange(1, 3, device=device)).sum(), weight)
    assert (gradient.device.type, gradient.tolist()) == (device, [2, 8])


def test_devices_do_not_mix_but_for_lone_numbers_and_indices(device):
    there = torch.ones(2, device=device)
    with pytest.raises(RuntimeError, match="same device"):
        there + torch.ones(2)
    with pytest.raises(RuntimeError, match="device"):
        torch.ones(2)[there.long()]
    with pytest.raises(TypeError, match="to numpy"):
        np.asarray(there)
    assert (there * torch.tensor(3.0))[[1]].tolist() == [3]


def test_its_draws_are_apart_from_the_hosts(device):
    before, draws = torch.get_rng_state(), []
    for seed in (1, 1, 2):
        with seeded_draws(seed, choose_device(device)):
            draws.append(torch.rand(3, device=device).tolist())
    assert draws[0] == draws[1] != draws[2]
    assert torch.equal(torch.get_rng_state(), before)


def test_capturing_does_no_work_and_a_replay_freezes_pythons_values(graph_device):
    gpu, total, step = torch.get_device_module(graph_device), torch.zeros(1, device=graph_device), 2
    graph = gpu.CUDAGraph()
    with gpu.graph(graph):
        doubled = total.add_(step) * 2
    assert total.tolist() == [0]
    step = 5
    graph.replay()
    graph.replay()
    assert (total.tolist(), doubled.tolist()) == ([4], [8])


def test_under_mps_rules_there_is_no_float64(mps):
    for make in (lambda: torch.ones(1).double().to(mps), lambda: torch.ones(1, device=mps).double()):
        with pytest.raises(TypeError, match="float64"):
            make()


def test_each_kind_of_crossing_is_counted(device):
    there = torch.ones(4, device=device)
    for up in (lambda: torch.ones(4).to(device), lambda: torch.tensor([1.0] * 4, device=device), lambda: there[[0, 1]]):
        assert crossings_of(up) == Crossings(uploads=1, bytes_up=16)
    assert crossings_of(there.tolist) == crossings_of(there.cpu) == Crossings(waits=1, bytes_down=16)
    for wait in (lambda: there.sum().item(), there.nonzero, lambda: there[there > 0]):
        assert crossings_of(wait).waits == 1
    assert crossings_of(lambda: there * 2 + torch.tensor(1.0)) == Crossings()
