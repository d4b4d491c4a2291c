"""A value that a function works out twice is compiled once, and nothing that only looks the same is."""

import numpy as np
import pytest
import torch
from torch import nn

from engine.compiler.native import building
from engine.compiler.native.program import Program
from engine.compiler.native.recording import record
from engine.data.batch import to_tensors
from engine.data.columns import Columns
from tests.engine.compiler.test_native import normal, same_as_torch

pytestmark = pytest.mark.skipif(building.missing_compiler() is not None, reason="needs a C++ compiler")


def squares(seed):
    return Columns(x=normal(6, 6, seed=seed), y=normal(6, 6, seed=seed + 10))


def steps_of(function, columns):
    return len(record(lambda given: {"out": function(given)}, columns).steps)


def test_a_value_is_made_once_however_many_steps_it_takes():
    def value(c):
        return (c.x @ c.y).tanh().mean(0)[None].gather(1, (c.x[:1] > 0).long())

    def once(c):
        return (made := value(c)) * made

    def twice(c):
        return value(c) * value(c)

    assert steps_of(twice, squares(0)) == steps_of(once, squares(0))
    same_as_torch(lambda c: {"out": twice(c)}, squares)


def test_a_convolutions_gradient_reads_the_patches_of_its_forward_pass():
    layer = nn.Conv2d(2, 3, 3)

    def gradient(c):
        return {"out": torch.autograd.grad(layer(c.x).square().sum(), layer.weight)[0]}

    recording = record(gradient, Columns(x=normal(4, 2, 5, 5)))
    images = recording.inputs[("x",)].buffer
    assert sum(view.buffer is images for step in recording.steps for view in step.reads) == 1


def changed_between(c):
    source = c.x * 2
    first = source.exp()
    source[0] += 1
    return first - source.exp()


def first_changed_later(c):
    first, second = c.x.exp(), c.x.exp()
    return first.mul_(c.y) + second


def second_changed_later(c):
    first, second = c.x.exp(), c.x.exp()
    before = second * 3
    return first + second.mul_(c.y) + before


def partly_overwritten(c):
    first, second = c.x.clone(), c.y.clone()
    first[0] = second[0] = c.x[1]
    return first - second


LOOKALIKES = {
    **{
        each.__name__: each for each in (changed_between, first_changed_later, second_changed_later, partly_overwritten)
    },
    "inputs": lambda c: c.x.exp() - c.y.exp(),
    "places": lambda c: c.x[0].exp() - c.x[1].exp() + c.x[:, 0].exp(),
    "numbers": lambda c: c.x * 2 - c.x * 3,
    "types": lambda c: (c.x * 99).int() + (c.x * 99).int().view(torch.float32).isnan() + (c.x * 99).char(),
    "totals": lambda c: c.x.amax(0) - c.x.amin(0) + c.x.amax(1),
    "layouts": lambda c: c.x.t().clone() - c.x.t().contiguous().t(),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_lookalikes_stay_apart(name):
    same_as_torch(lambda c: {"out": LOOKALIKES[name](c)}, squares)


def test_inputs_that_are_changed_in_the_same_way_stay_apart():
    def function(c):
        c.x[0] = c.y[0] = 1.0
        c.x[1] = c.y[1] = torch.ones(6).exp()
        return {"out": c.x - c.y}

    same_as_torch(function, squares)


def test_a_weight_is_read_again_after_its_update_and_each_copy_of_it_is_written():
    weight, copies = torch.zeros(3), (torch.zeros(3), torch.zeros(3))

    def function(c):
        before = weight + 1
        weight.add_(c.x)
        for copy in copies:
            copy.copy_(weight)
        return {"gain": (weight + 1) - before}

    given = Columns(x=torch.tensor([1.0, 2, 3]))
    assert Program(function, given)(given)["gain"].tolist() == [1, 2, 3]
    assert [copy.tolist() for copy in copies] == [[1, 2, 3]] * 2


def test_memory_is_read_again_after_a_write_through_another_tensor():
    array = np.zeros(4, np.float32)
    whole, tail = torch.from_numpy(array), torch.from_numpy(array[1:])

    def function(c):
        tail.add_(c.x + whole.sum())
        return {"total": whole.sum()}

    given = Columns(x=torch.ones(3))
    program = Program(function, given)
    assert [program(given)["total"] for _ in range(2)] == [3, 15]


def test_two_draws_stay_two():
    def function(c):
        return {"out": torch.rand(6).exp() - torch.rand(6).exp()}

    program = Program(function, squares(0))
    torch.manual_seed(0)
    got = to_tensors(program(squares(0)))
    torch.manual_seed(0)
    torch.testing.assert_close(got, function(squares(0)))
