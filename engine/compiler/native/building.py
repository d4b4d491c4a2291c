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

from engine.cache import cache_folder

_HEADER = Path(__file__).with_name("kernels.h").read_text(encoding="utf-8")
# By `platform.machine()`, since a compiler refuses another processor's flags. Apple's "arm64" needs none: its compiler
# takes an M1 for granted, and before version 15 refuses -march=native.
_PROCESSOR_FLAGS = {"x86_64": ["-march=native", "-mprefer-vector-width=512"], "aarch64": ["-mcpu=native"]}
_COMMON_FLAGS = ["-std=c++17", "-O3", "-fPIC", "-w"]
_COMMON_FLAGS += ["-fno-math-errno", "-fno-trapping-math", "-ffp-contract=fast", "-fopenmp-simd"]
_COMMON_FLAGS += ["-fno-builtin"]  # or a loop over a short row becomes a memcpy, which GCC does in narrow pieces
_FLAGS = [*_COMMON_FLAGS, *_PROCESSOR_FLAGS.get(platform.machine(), [])]


def missing_compiler() -> str | None:
    """Why no C++ compiler can be run, and what to do about it. None if one can."""
    if sys.platform == "win32":  # the kernels use GCC's extensions, and take a `long` for 64 bits
        return "compiling does not work on Windows; use WSL for faster updates"
    program = _compiler()[0]
    if shutil.which(program):
        return None
    return f"there is no C++ compiler ({program} was not found); install one for faster updates"


def probe() -> None:
    """Ask the compiler now what `build` would ask it first."""
    _target(_compiler())


def build(source: str) -> ctypes.CDLL:
    source = f"{_HEADER}\nnamespace treadle {{\n{source}\n}}\n"
    name = hashlib.sha256(f"{_FLAGS}{_target(_compiler())}{source}".encode()).hexdigest()[:32]
    folder = _private_folder()
    for library in folder.glob(f"{name}-*.so"):
        with suppress(OSError):
            if library.name == _checked_name(name, library):  # loading one that is cut short would crash
                return _load(library)
    with TemporaryDirectory(dir=folder) as scratch:  # several processes may build it at once
        built = Path(scratch, "built.so")
        _run(_compiler(), "-shared", "-o", str(built), source=source)
        return _load(built.replace(folder / _checked_name(name, built)))


def _private_folder() -> Path:
    """The cache holds code that will run, so each user has a folder that no other can write."""
    cache = cache_folder()
    cache.mkdir(0o755, parents=True, exist_ok=True)
    folder = cache / f"user-{os.getuid()}"
    folder.mkdir(0o700, exist_ok=True)
    if (status := folder.lstat()).st_uid != os.getuid() or status.st_mode & 0o022:
        raise PermissionError(f"others can write {folder}; remove it, or set TREADLE_CACHE_DIR to another place")
    return folder


def _checked_name(name: str, library: Path) -> str:
    return f"{name}-{hashlib.sha256(library.read_bytes()).hexdigest()[:16]}.so"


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
