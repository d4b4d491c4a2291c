"""A pytest plugin under which every compiled kernel is built for aarch64 and runs in qemu. Torch stays on the host.

`make test-aarch64` runs the compiler's own tests with it, and those below.
"""

import ctypes
import subprocess
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from engine.compiler.native import building, program
from engine.data.columns import Columns
from engine.environ import changed_environment

CROSS_GCC = "aarch64-linux-gnu-g++"
# A cross compiler cannot ask the processor what it is. Neither of these has vectors other than NEON's.
COMPILERS = {"gcc": f"{CROSS_GCC} -mcpu=neoverse-n1", "clang": "clang++ --target=aarch64-linux-gnu -mcpu=apple-m1"}
QEMU = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]


class EmulatedLibrary:
    """Stands for the loaded library. A kernel's address is a small number, which no argument's can be."""

    def __init__(self, runner, storages, path):
        self.path, self._runner, self._names = path.resolve(strict=True), runner, {}
        self._blocks = [(each.data_ptr(), each.nbytes()) for each in storages]
        self._offsets = np.cumsum([0, *(-(-size // 64) * 64 for _, size in self._blocks)])

    def __getattr__(self, name):
        self._names[len(self._names) + 1] = name
        return len(self._names)

    def run(self, table, first, last):
        entries = [self._names.get(address) or str(self._offset(address)) for address in table[:-1]]
        memory = bytearray(self._offsets[-1])
        for (address, size), offset in zip(self._blocks, self._offsets, strict=False):
            memory[offset : offset + size] = ctypes.string_at(address, size)
        command = [*QEMU, self._runner, self.path, str(len(memory)), *entries]
        after = subprocess.run(command, input=memory, stdout=subprocess.PIPE, check=True).stdout
        for (address, size), offset in zip(self._blocks, self._offsets, strict=False):
            ctypes.memmove(address, after[offset : offset + size], size)
        return after[-1]

    def _offset(self, address):
        blocks = zip(self._blocks, self._offsets, strict=False)
        return next(offset + address - start for (start, size), offset in blocks if start <= address < start + size)


def pytest_addoption(parser):
    parser.addoption("--cross-compiler", choices=COMPILERS, default="gcc")


def pytest_collection_modifyitems(items):
    """The tests for each width of x86's vectors would repeat each other."""
    items[:] = [each for each in items if not {"sse", "avx2"} & {*each.name.strip("]").split("-")}]


@pytest.fixture(scope="session")
def runner(tmp_path_factory):
    path = tmp_path_factory.mktemp("aarch64") / "run_kernels"
    subprocess.run([CROSS_GCC, "-O1", Path(__file__).with_name("run_kernels.cpp"), "-o", path], check=True)
    return path


@pytest.fixture(autouse=True)
def emulated(runner, monkeypatch, pytestconfig):
    """The libraries that the test's programs have built."""
    libraries, usual = [], program._built

    def build(storages, source):
        with (
            changed_environment({"CXX": COMPILERS[pytestconfig.option.cross_compiler]}),
            mock.patch.multiple(
                building, _FLAGS=building._COMMON_FLAGS, _load=partial(EmulatedLibrary, runner, storages)
            ),
        ):
            libraries.append(building.build(source))
        return libraries[-1]

    def built(steps):
        storages = {view.buffer.storage.data_ptr(): view.buffer.storage for step in steps for view in step.views}
        with mock.patch.object(program, "build", partial(build, storages.values())):
            return usual(steps)

    monkeypatch.setattr(program, "_built", built)
    return libraries


@pytest.mark.parametrize(
    "function", [lambda x: x @ x, torch.tanh, torch.exp, torch.log], ids=["product", "tanh", "exp", "log"]
)
def test_kernels_use_neon(function, emulated):
    program.Program(lambda columns: {"out": function(columns.x)}, Columns(x=torch.ones(64, 64)))
    (library,) = emulated
    listing = subprocess.check_output(["aarch64-linux-gnu-objdump", "--disassemble", library.path], text=True)
    assert any("fmla" in line and ".4s" in line for line in listing.splitlines())  # four multiply-adds at once
