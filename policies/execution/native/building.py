"""Compiling C++ to a library, which is cached on disk."""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from platformdirs import user_cache_path

_HEADER = Path(__file__).with_name("kernels.h").read_text(encoding="utf-8")
# By `platform.machine()`, since a compiler refuses another processor's flags. Apple's "arm64" needs none: its compiler
# takes an M1 for granted, and before version 15 refuses -march=native.
_PROCESSOR_FLAGS = {"x86_64": ["-march=native", "-mprefer-vector-width=512"], "aarch64": ["-mcpu=native"]}
_COMMON_FLAGS = ["-std=c++17", "-O3", "-fPIC", "-w"]
_COMMON_FLAGS += ["-fno-math-errno", "-fno-trapping-math", "-ffp-contract=fast", "-fopenmp-simd"]
_FLAGS = [*_COMMON_FLAGS, *_PROCESSOR_FLAGS.get(platform.machine(), [])]


def missing_compiler() -> str | None:
    """The name of the C++ compiler that would be run, if it is not installed."""
    if sys.platform == "win32":  # the kernels use GCC's extensions, and take a `long` for 64 bits
        return "g++ or clang++ on Linux, macOS or WSL"
    program = _compiler()[0]
    return None if shutil.which(program) else program


def build(source: str) -> ctypes.CDLL:
    source = f"{_HEADER}\nnamespace treadle {{\n{source}\n}}\n"
    name = hashlib.sha256(f"{_FLAGS}{_target(_compiler())}{source}".encode()).hexdigest()[:32]
    library = Path(os.environ.get("TREADLE_CACHE_DIR") or user_cache_path("treadle")).absolute() / f"{name}.so"
    with suppress(OSError):
        return _load(library)
    library.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=library.parent) as scratch:  # several processes may build it at once
        _run(_compiler(), "-shared", "-o", f"{scratch}/built.so", source=source)
        Path(scratch, "built.so").replace(library)
    return _load(library)


def _load(library: Path) -> ctypes.CDLL:
    return ctypes.CDLL(str(library))


def _compiler() -> tuple[str, ...]:
    """`CXX` is a program's path, or as make reads it a command, such as `ccache g++`."""
    given = os.environ.get("CXX", "").strip() or "c++"
    with suppress(ValueError):  # an open quote
        if not shutil.which(given):
            return tuple(shlex.split(given))
    return (given,)


@cache
def _target(compiler: tuple[str, ...]) -> list[str]:
    """The compiler's version and this processor's instruction sets, since machines can share a home folder."""
    return sorted(_run(compiler, "-dM", "-E").splitlines())


def _run(compiler: tuple[str, ...], *arguments: str, source: str = "") -> str:
    # In a session of its own, Ctrl-C reaches only the run, which stops in good order.
    command = [*compiler, *_FLAGS, *arguments, "-x", "c++", "-"]
    done = subprocess.run(
        command, input=source, capture_output=True, encoding="utf-8", errors="replace", start_new_session=True
    )
    if done.returncode:
        raise RuntimeError(f"{shlex.join(compiler)} exited with {done.returncode}. {done.stderr}")
    return done.stdout
