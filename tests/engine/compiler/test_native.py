"""The compiler, held against torch one operation at a time and on random programs."""

import os
import platform
import shlex
from collections import deque
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from engine.compiler.native import building, operations
from engine.compiler.native.draws import filled_by
from engine.compiler.native.program import Program
from engine.compiler.native.recording import UntraceableError
from engine.compiler.native.steps import TorchCall
from engine.data.batch import to_tensors
from engine.data.columns import Columns

pytestmark = pytest.mark.skipif(building.missing_compiler() is not None, reason="needs a C++ compiler")

aten = torch.ops.aten
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, 30.0, -200.0, torch.inf, -torch.inf, torch.nan]


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def same_as_torch(function, make_columns, left_to_torch=(), **tolerance):
    """Compiled on one draw of the columns, and compared on two others, so that nothing frozen or left over passes."""
    program = Program(function, make_columns(0))
    for seed in (1, 2):
        columns = make_columns(seed)
        torch.testing.assert_close(to_tensors(program(columns)), function(columns), equal_nan=True, **tolerance)
    assert {operation.overloadpacket for operation in program.left_to_torch} == set(left_to_torch)


def table(seed):
    x, y = normal(20, 5, seed=seed), normal(20, 5, seed=seed + 10)
    y[0], x[1, 2:] = x[0], x[1].max()  # ties
    return Columns(x=x, y=y, whole=(x * 2).long(), index=(y.abs() * 2).long() % 5, flag=y > 0, byte=(x * 99).byte())


FORWARD = {
    "arithmetic": lambda c: torch.add(c.x, c.y, alpha=2) * torch.sub(c.x, c.y[0], alpha=3) / (5 - c.y[:, :1]) - c.x**2,
    "promotion": lambda c: c.whole / 3 + c.byte / 255 + c.flag * c.x.double() + (c.byte + 200) + (c.whole < 0.5),
    "comparisons": lambda c: torch.stack([c.x == c.y, c.x != c.y, c.x < c.y, c.x <= c.y, c.x > 0, c.x >= c.y]),
    "logic": lambda c: (~c.flag & c.x.bool() | c.whole.logical_and(c.x * 0.1)).logical_or(c.whole.logical_not()),
    "bits": lambda c: (~c.whole & 6) | c.index,
    "casts": lambda c: torch.cat([(c.x * 3).int(), c.whole.short(), c.x.char(), c.flag + c.flag]),
    "fills": lambda c: (
        torch.full_like(c.x, 2) + torch.ones(5) + c.x.new_ones(5) + c.x.new_zeros(1) + torch.arange(3, 8)
    ),
    "literal": lambda c: torch.tensor([1.0, 2, 3, 4, 5]).add_(c.x[0]),
    "in place": lambda c: c.x.clone()[::2].mul_(c.y[1::2]).t().masked_fill_(c.flag[:10].t(), -torch.inf),
    "shifted": lambda c: (c.x + 1).index_select(0, c.index[:, 0])[1:] * (c.x + 1)[:-1],
    "square": lambda c: (square := c.x[:5] * 2) + square.t(),
    "totals": lambda c: torch.stack([c.x.sum(), c.x.mean(), c.flag.sum(), c.x.amin(), c.flag.any(), c.flag.all()]),
    "axes": lambda c: c.x.view(4, 5, 5).sum((0, 2)) + c.x.amax(0) + c.x.t().mean(-1) + c.x[:1].sum(0) + c.flag.any(0),
    "argmax": lambda c: torch.cat([c.x.argmax(1), c.whole.argmax(0), c.x.max(-1).indices]),
    "cumsum": lambda c: c.x.cumsum(0) + c.flag.cumsum(1),
    "pad": lambda c: F.pad(c.x, (1, 0, 0, 2), value=3),
    "angles": lambda c: c.x.sin() + c.x.cos() + c.x.atan() + c.x.atan2(c.y) + c.x.hypot(c.y) + (c.x / 9).tan(),
    "arcs": lambda c: (c.x / 9).asin() + (c.x / 9).acos() + c.x.sinh() + c.x.cosh() + c.x.expm1(),
    "rounding": lambda c: torch.stack([c.x.floor(), c.x.ceil(), c.x.trunc(), (c.whole / 2).round(), c.whole.floor()]),
    "remainders": lambda c: torch.stack([c.x % 0.7, c.x % -0.7, c.whole % 3, c.whole % -3, c.byte % 7, c.whole % -1]),
    "quotients": lambda c: torch.stack([c.x // 0.7, c.x // -0.7, c.whole // 3, c.whole.div(-3, rounding_mode="floor")]),
    "powers": lambda c: c.x**3 + c.x.abs() ** 1.7 + 2**c.x + c.x.abs() ** c.y.abs() + c.whole**2,
    "either": lambda c: (c.flag ^ (c.x > 0)) + (c.whole ^ 5) + c.flag.logical_xor(c.x) + c.x.new_full((5,), 2),
    "tiles": lambda c: c.x.t().repeat(2, 1, 3).flip(1),
    "rows": lambda c: c.x[c.index[:, 0] - 2] + c.x[torch.arange(20), c.index[:, 1]][:, None] + c.y[:, c.index[0]],
    "apart": lambda c: c.x.view(5, 4, 5)[c.index[:3, :1], :, c.index[0, :2]],
    "set": lambda c: c.x.index_put((torch.arange(20), c.index[:, 0] - 3), c.y[:, 0]),
    "counted": lambda c: c.whole.clone().index_put_((c.index[:, 0],), c.index, accumulate=True),
    "where set": lambda c: c.x.index_put((c.flag[:, 0],), torch.tensor(3.0)),
    "scatter": lambda c: c.x.scatter(1, c.index[:9, :1], 7.0) + c.x.clone().scatter_add_(0, c.index[:4, :3], c.y),
    "rows set": lambda c: c.x.index_put((c.flag[:, 0],), c.y[0]) + c.x[c.index[:, 0].int()],
    "flags added": lambda c: c.flag.scatter_add(1, c.index, c.flag).view(torch.uint8),
    "least": lambda c: torch.cat([c.x.argmin(1), c.byte.argmin(0), c.whole.min(1).indices, (-c.x).min(-1).indices]),
    "extremes": lambda c: c.x.min(0).values + c.x.min() + c.whole.max() + c.whole.count_nonzero(0),
    "norms": lambda c: c.x.norm(1, 1) + c.x.norm(torch.inf, 1) + c.x.norm(torch.inf) + c.x.count_nonzero(),
    "distances": lambda c: torch.cdist(c.x.repeat(2, 1), c.y[1:4] + 9)[:20] + torch.cdist(c.x, c.y[:3], p=1),
    "small products": lambda c: c.x[:, :4].view(20, 2, 2) @ c.y[:, :2, None] + (c.x @ c.y[0]).dot(c.y[:, 0]),
    "rolled": lambda c: c.x.roll(1, 1) + c.y.t().roll((-7, 20), (0, 1)).t(),
    "sundries": lambda c: c.x.fmod(-0.7) + c.x.deg2rad() + torch.eye(5)[c.index[:, 0]],
    "checked": lambda c: torch.distributions.Normal(c.x, c.y.exp()).entropy(),
    "empty": lambda c: torch.cat([c.x[:0] + 1, c.x]),
}
DIFFERENTIATED = {
    "softmax": lambda x, c: x.softmax(1) * c.y + x.log_softmax(0) * c.y + x.logsumexp(1, True),
    "moments": lambda x, c: torch.linalg.vector_norm(x, dim=1).sum() + x.amax(1).sum() + x.mean(0).square(),
    "activations": lambda x, c: x.relu() + x.tanh() + x.sigmoid() + F.softplus(x, 2, 3) + x.abs(),
    "curves": lambda x, c: (x * x + 1).log() + x.exp().log1p() + (x.tanh() / 2).atanh() + (x * x + 1).sqrt(),
    "choices": lambda x, c: torch.where(c.flag, x.clamp(-1, 0.5), x.minimum(c.y)) + x.maximum(c.y) + x.clamp(max=c.y),
    "huber": lambda x, c: F.huber_loss(x, c.y, reduction="none", delta=0.7),
    "lerp": lambda x, c: x.lerp(c.y, 0.1) + x.lerp(c.y, 0.9) + x.addcmul(x, c.y, value=2) + (x * x + 1).reciprocal(),
    "parts": lambda x, c: torch.cat([x[2:9:3, 1:], x[4, 1:][None]]).square(),
    "picked": lambda x, c: x.gather(1, c.index).square() + x[c.index[:, 0]].square(),
    "batched": lambda x, c: x.view(2, 10, 5).bmm(c.y.view(2, 5, 10)),
}


def test_each_operation():
    def results(columns):
        more = {"gather": columns.x.gather(1, columns.index[:7, :3]), "spread": columns.x.std() + columns.x.var(0)}
        return {**more, **{name: function(columns) for name, function in FORWARD.items()}}

    same_as_torch(results, table)


def test_each_gradient():
    def gradients(columns):
        x = columns.x.clone().requires_grad_()
        values = {name: function(x, columns) for name, function in DIFFERENTIATED.items()}
        return {name: (value.sum().detach() + torch.autograd.grad(value.sum(), x)[0]) for name, value in values.items()}

    same_as_torch(gradients, table, rtol=2e-5, atol=2e-5)


def test_zeros_infinities_and_nans():
    unary = ["relu", "tanh", "sigmoid", "exp", "log", "abs", "sqrt", "rsqrt", "neg"]
    unary += ["log1p", "sin", "cos", "isnan", "isinf", "isfinite", "floor"]

    def results(c):
        pairs = torch.stack([c.x, c.y], 1)
        both = {"min": c.x.minimum(c.y), "max": pairs.amax(1), "arg": pairs.argmax(1), "clamp": c.x.clamp(-1, 1)}
        return {**both, "logsumexp": pairs.logsumexp(1), **{name: getattr(c.x, name)() for name in unary}}

    x, y = torch.cartesian_prod(*[torch.tensor(SPECIAL)] * 2).t()
    same_as_torch(results, lambda seed: Columns(x=x.roll(seed), y=y.roll(seed)))


def test_logarithms_and_sines_are_as_good_as_single_precision_allows():
    sizes = torch.logspace(-44, 38, 200_001, dtype=torch.float64).float()
    positive = torch.cat([sizes, torch.linspace(0.5, 2, 100_001)])
    angles = torch.cat([torch.linspace(-1e4, 1e4, 200_001), torch.linspace(-4, 4, 100_001)])
    inputs = Columns(log=positive, log1p=torch.cat([sizes, -sizes[sizes < 1]]), sin=angles, cos=angles)
    got = to_tensors(Program(lambda c: {name: getattr(x, name)() for name, x in c.items()}, inputs)(inputs))
    for name, x in inputs.items():
        torch.testing.assert_close(got[name].double(), getattr(x.double(), name)(), rtol=4e-7, atol=1e-44)


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (lambda c: c.x[c.index - 21], IndexError),
        (lambda c: c.x.scatter(1, (c.index - 2) * 9, 1.0), IndexError),
        (lambda c: c.whole % (c.index - 1), ZeroDivisionError),
        (lambda c: torch.multinomial(c.index - 0.5, 1), RuntimeError),
    ],
)
def test_what_torch_would_refuse_is_refused(function, kind):
    harmless = Columns(table(0), index=torch.full((20, 5), 2))
    with pytest.raises(kind, match="in compiled code"):
        Program(lambda c: {"y": function(c)}, harmless)(table(1))


def test_draws_that_depend_on_values_are_torchs_own():
    def draws(c):
        spread, chance = c.y.abs(), c.x.sigmoid()
        normals = torch.normal(c.x, spread) + torch.normal(c.x, 2.0) + torch.normal(1.0, spread)
        return {"normal": normals, "coin": torch.bernoulli(chance), "die": torch.multinomial(chance, 1)}

    program = Program(draws, table(0))
    torch.manual_seed(0)
    got = to_tensors(program(table(1)))
    torch.manual_seed(0)
    torch.testing.assert_close(got, draws(table(1)))
    assert all(filled_by(step) for step in program.steps if isinstance(step, TorchCall))


def test_exp_and_tanh_are_as_good_as_single_precision_allows():
    x = torch.cat([torch.linspace(-87, 88.7, 200_001), torch.linspace(-9, 9, 200_001), torch.logspace(-30, 0, 31)])
    got = to_tensors(Program(lambda c: {"exp": c.x.exp(), "tanh": c.x.tanh()}, Columns(x=x))(Columns(x=x)))
    for name, values in got.items():
        torch.testing.assert_close(values.double(), getattr(x.double(), name)(), rtol=4e-7, atol=0)
    assert got.tanh.abs().max() <= 1


def products(columns):
    left, right, flipped_left, flipped_right, bias = columns.values()
    return {
        "plain": left @ right,
        "linear": F.linear(left, flipped_right, bias[: len(flipped_right)]),
        "flipped": torch.addmm(bias[::2], flipped_left.t(), flipped_right.t()),
        "left flipped": flipped_left.t() @ right,
        "sliced": left[:, -1:] @ right[-1:, ::2],
        "column bias": torch.addmm(left[:, :1], left, right),
    }


@pytest.mark.parametrize("lanes", ["native", pytest.param("avx2", marks=pytest.mark.learning), "sse"])
@pytest.mark.parametrize(
    ("m", "k", "n"), [(1, 1, 1), (7, 3, 17), (13, 35, 150), (2, 1025, 3), (70, 5, 3), (32, 643, 144)]
)
def test_products_of_awkward_sizes_and_strides(m, k, n, lanes, monkeypatch):
    if lanes != "native":
        if platform.machine() != "x86_64":
            pytest.skip("needs an x86 processor")
        monkeypatch.setattr(building, "_FLAGS", [*building._FLAGS, "-mno-avx" if lanes == "sse" else "-mno-avx512f"])
    sizes = [(m, k), (k, n), (k, m), (n, k), (2 * n,)]

    def operands(seed):
        return Columns({str(index): normal(*size, seed=10 * seed + index) for index, size in enumerate(sizes)})

    same_as_torch(products, operands, rtol=1e-4, atol=1e-4)


MOVES = [
    lambda a, b: a * b,
    lambda a, b: (a - b).tanh(),
    lambda a, b: a.t(),
    lambda a, b: a.sum(0, True).expand(6, 6) * 0.1 + b,
    lambda a, b: b - a.amax(1, True),
    lambda a, b: a.mean() + b,
    lambda a, b: (a @ b).tanh(),
    lambda a, b: torch.cat([a[3:], b[:3]]),
    lambda a, b: a.cumsum(1) * 0.3,
    lambda a, b: a.add_(b.clone(), alpha=0.5),
    lambda a, b: a.mul_(0.5),
    lambda a, b: (a[1:4, ::2].copy_(b[:3, :3].clone()), a)[1],
]


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(n, marks=pytest.mark.learning) for n in range(4, 60))])
def test_fusing_and_sharing_memory_change_no_random_program(seed):
    """The moves alias and overwrite each other's tensors, and a weight that lasts from call to call."""

    def run(weight, columns):
        rng, pool = np.random.default_rng(seed), [weight, columns.x * 1, columns.x.t() * 2]
        for _ in range(40):
            a, b = (pool[index] for index in rng.integers(-min(len(pool), 4), 1, size=2))
            pool.append(MOVES[rng.integers(len(MOVES))](a, b))
        return {str(index): pool[index].clone() for index in (10, 25, -2, -1)}

    own, compiled = normal(6, 6), normal(6, 6)
    program = Program(lambda columns: run(compiled, columns), Columns(x=normal(6, 6)))
    for draw in (1, 2):
        columns = Columns(x=normal(6, 6, seed=draw))
        got, expected = (to_tensors(program(columns)), compiled), (run(own, columns), own)
        torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-3)


def test_other_operations_are_left_to_torch_with_their_state_and_random_stream():
    def network():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.GELU(), nn.Dropout(), nn.LayerNorm(4))

    def twice(run):
        return [to_tensors(run(table(seed))) for seed in (1, 2)]

    eager = network()
    expected = twice(lambda columns: {"out": eager(columns.x)[columns.index[:, 0]].detach()})
    model = network()
    program = Program(lambda columns: {"out": model(columns.x)[columns.index[:, 0]]}, table(0))
    torch.testing.assert_close((twice(program), model.state_dict()), (expected, eager.state_dict()))
    assert aten.bernoulli_.float in program.left_to_torch


def test_a_large_product_is_left_to_torchs_threads(monkeypatch):
    monkeypatch.setattr(operations, "_WORTH_THREADS", 500)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    same_as_torch(lambda c: {"large": c.x @ c.y.t(), "small": c.x[:2] @ c.y.t()}, table, [aten.mm])


def test_recording_changes_no_tensor():
    counter = torch.zeros(())
    program = Program(lambda columns: {"sum": columns.x + counter.add_(1)}, Columns(x=torch.ones(1)))
    assert counter.item() == 0
    assert [program(Columns(x=np.ones(1, np.float32))).sum[0] for _ in range(2)] == [2, 3]


@pytest.mark.parametrize(
    "peek", [lambda x: x.item(), lambda x: 1 if x > 0 else 2, lambda x: x.tolist()[0], np.asarray, lambda x: x[x > 0]]
)
def test_reading_a_value_is_refused(peek):
    with pytest.raises(UntraceableError):
        Program(lambda columns: {"out": columns.x * torch.as_tensor(peek(columns.x))}, Columns(x=torch.ones(1)))


THROUGH_PYTHON = {
    "Tensor": lambda c: torch.Tensor([c.x[0, 0]]),
    "FloatTensor": lambda c: torch.FloatTensor([[c.flag[0, 0]]]),
    "LongTensor": lambda c: torch.LongTensor([c.index[0, 0]]),
    "BoolTensor": lambda c: torch.BoolTensor([c.flag[0, 0]]),
    "deque": lambda c: torch.tensor(deque(c.x[0])),
    "index": lambda c: c.x[:, [*c.index[0]]],
    "long index": lambda c: c.x[[*c.index.flatten()[:32]]],
    "assignment": lambda c: c.x.__setitem__((0, [*c.index[0]]), 1.0),
    "map_": lambda c: c.x.map_(c.y, max),
}


@pytest.mark.parametrize("name", THROUGH_PYTHON)
def test_a_tensor_that_torch_fills_through_python_is_refused(name):
    with pytest.raises(UntraceableError, match=r"line \d+ of test_native.py"):
        Program(lambda c: {"out": THROUGH_PYTHON[name](c)}, table(0))


@pytest.mark.parametrize("index", [-1, 5, 2**40])
def test_an_index_out_of_range_is_an_error(index):
    program = Program(lambda columns: {"out": columns.x.gather(1, columns.index)}, table(0))
    with pytest.raises(IndexError):
        program(Columns(table(0), index=torch.full((20, 5), index)))
    program(table(0))


def test_a_library_is_built_once_and_again_if_it_is_damaged(monkeypatch):
    runs, run = [], building._run
    monkeypatch.setattr(building, "_run", lambda *given, **named: runs.append("-o" in given) or run(*given, **named))
    source = 'extern "C" int answer() { return 42; }'
    monkeypatch.setenv("TREADLE_CACHE_DIR", "a cache")
    assert [building.build(source).answer() for _ in range(2)] == [42, 42]
    (library,) = Path("a cache").glob("*/*")
    damaged = Path("damaged", *library.parts[1:])
    damaged.parent.mkdir(0o700, parents=True)
    damaged.write_bytes(library.read_bytes()[: library.stat().st_size // 2])
    monkeypatch.setenv("TREADLE_CACHE_DIR", "damaged")
    assert (building.build(source).answer(), sum(runs)) == (42, 2)


def test_the_cache_is_private_and_one_that_others_can_write_is_not_used(monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE_DIR", "cache")
    before = os.umask(0)
    try:
        building.build("")
    finally:
        os.umask(before)
    (folder,) = Path("cache").iterdir()
    assert [each.stat().st_mode & 0o777 for each in (folder.parent, folder)] == [0o755, 0o700]
    folder.chmod(0o770)
    with pytest.raises(PermissionError, match="others can write"):
        building.build("")


@pytest.mark.parametrize("as_path", [False, True])
def test_cxx_is_a_command_or_a_path_with_spaces(as_path, monkeypatch):
    wrapper = Path("my compiler").absolute()
    wrapper.write_text(f'#!/bin/sh\nexec {shlex.join(building._compiler())} "$@"\n')
    wrapper.chmod(0o755)
    monkeypatch.setenv("CXX", str(wrapper) if as_path else f"env '{wrapper}' -DANSWER=42")
    assert building.missing_compiler() is None
    source = '#ifndef ANSWER\n#define ANSWER 7\n#endif\nextern "C" int answer() { return ANSWER; }'
    assert building.build(source).answer() == (7 if as_path else 42)


@pytest.mark.parametrize(("given", "missing"), [("no-ccache g++", "no-ccache"), ("'g++", "'g++")])
def test_a_command_that_cannot_run_is_named(given, missing, monkeypatch):
    monkeypatch.setenv("CXX", given)
    assert f"({missing} was not found)" in building.missing_compiler()
