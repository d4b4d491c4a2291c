"""Convolutions and norms in compiled code, with their gradients and running statistics, against torch's."""

import subprocess
import sys
from copy import deepcopy

import pytest
import torch
from torch import nn

from engine.compiler.native import building, convolutions
from engine.compiler.native.program import Program
from engine.data.batch import to_tensors
from engine.data.columns import Columns
from tests.engine.compiler.test_native import normal

pytestmark = pytest.mark.skipif(building.missing_compiler() is not None, reason="needs a C++ compiler")


def with_gradients(layers, arrange):
    def function(columns):
        x = columns.x.requires_grad_()
        out = layers(arrange(x))
        slope = torch.arange(out.numel()).view(out.shape) * 0.1 - 3
        grads = torch.autograd.grad(out, [x, *layers.parameters()], slope.tanh())
        order = [stride for stride, size in zip(out.stride(), out.shape, strict=True) if size > 1]
        return {
            "out": out.detach(),
            "order": torch.tensor(order),
            **dict(zip("abcdefghi", grads, strict=False)),
        }

    return function


def left_to_torch(layers, shape, arrange=lambda x: x):
    """After holding two compiled calls against eager ones."""
    for seed, weight in enumerate(layers.parameters()):
        weight.data = normal(*weight.shape, seed=seed) / 2
    eager = deepcopy(layers)
    program = Program(with_gradients(layers, arrange), Columns(x=normal(*shape)))
    for seed in (1, 2):
        got = to_tensors(program(Columns(x=normal(*shape, seed=seed)))), layers.state_dict()
        wanted = with_gradients(eager, arrange)(Columns(x=normal(*shape, seed=seed))), eager.state_dict()
        torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)
    return {operation.overloadpacket.__name__ for operation in program.left_to_torch}


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv2d(2, 3, (3, 2), stride=(2, 1), padding=(1, 2), dilation=(1, 2)), (4, 2, 8, 5)),
        (nn.Conv1d(2, 3, 3, stride=2, bias=False), (1, 2, 10)),
    ],
)
def test_a_small_convolution_is_compiled(layer, shape):
    assert not left_to_torch(layer, shape)


def test_a_convolution_keeps_channels_last():
    layers = nn.Sequential(nn.Conv2d(4, 5, 3), nn.ReLU())
    assert not left_to_torch(layers, (3, 6, 5, 4), lambda x: x.permute(0, 3, 1, 2))


def test_large_grouped_and_transposed_convolutions_are_left_to_torch(monkeypatch):
    both = {"convolution", "convolution_backward"}
    assert left_to_torch(nn.Conv2d(2, 2, 3, groups=2), (2, 2, 4, 4)) == both
    assert left_to_torch(nn.ConvTranspose2d(2, 2, 3), (2, 2, 4, 4)) == both
    monkeypatch.setattr(convolutions, "_MOST_MULTIPLICATIONS", 100)
    assert left_to_torch(nn.Conv2d(2, 2, 3), (2, 2, 4, 4)) == both


def test_a_large_convolution_takes_its_stride_as_channels(monkeypatch):
    monkeypatch.setattr(convolutions, "_MOST_MULTIPLICATIONS", 100)
    shapes, with_channels = [], convolutions._with_channels
    monkeypatch.setattr(convolutions, "_with_channels", lambda *args: shapes.append(args[1]) or with_channels(*args))
    layer = nn.Conv2d(3, 5, (3, 4), stride=(3, 2), padding=(1, 0))
    assert left_to_torch(layer, (2, 9, 10, 3), lambda x: x.permute(0, 3, 1, 2))
    assert set(shapes) == {3, 6}


RECORDS_EVERYTHING = """
import sys
from torch import autograd, nn
from engine.compiler.native.recording import record
from engine.data.columns import Columns
from tests.engine.compiler.test_native import DIFFERENTIATED, FORWARD, normal, table

def convolved(columns):
    x = columns.x.requires_grad_()
    return dict(zip("abc", autograd.grad(layers(x).sum(), [x, *layers.parameters()])))

layers = nn.Sequential(nn.Conv2d(2, 3, 3, padding=1), nn.Flatten(), nn.LayerNorm(48), nn.BatchNorm1d(48))
record(convolved, Columns(x=normal(2, 2, 4, 4)))
record(lambda c: {name: each(c) for name, each in FORWARD.items()}, table(0))
record(lambda c: {name: each(c.x, c) for name, each in DIFFERENTIATED.items()}, table(0))
print("sympy" in sys.modules)
"""


def test_recording_does_not_import_sympy(pytestconfig):
    """Torch's Python form of an operation such as `@` would, and that takes longer than all the rest."""
    command = [sys.executable, "-c", RECORDS_EVERYTHING]
    assert subprocess.check_output(command, cwd=pytestconfig.rootpath, text=True) == "False\n"


def test_norms_are_compiled_in_each_mode():
    frozen = nn.BatchNorm1d(3, eps=0.1).eval()
    frozen.running_mean, frozen.running_var = normal(3), normal(3).exp()
    layers = nn.Sequential(
        *(nn.BatchNorm1d(3, momentum=0.3), nn.Tanh(), nn.LayerNorm(3, elementwise_affine=False), frozen),
        *(nn.LayerNorm(3, bias=False), nn.BatchNorm1d(3, affine=False, track_running_stats=False)),
    )
    assert not left_to_torch(layers, (6, 3))


def test_batch_norm_of_images_is_left_to_torch_with_its_statistics():
    assert left_to_torch(nn.BatchNorm2d(2), (3, 2, 4, 4)) == {"native_batch_norm", "native_batch_norm_backward"}
