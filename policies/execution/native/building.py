"""Compiling C++ to a library, which is cached on disk."""

import ctypes
import hashlib
import os
import platform
import shutil
import subprocess
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from platformdirs import user_cache_path

_HEADER = Path(__file__).with_name("kernels.h").read_text(encoding="utf-8")
_FLAGS = ["-std=c++17", "-O3", "-march=native", "-fno-math-errno", "-fno-trapping-math", "-fopenmp-simd", "-fPIC", "-w"]
_FLAGS += ["-ffp-contract=fast", *["-mprefer-vector-width=512"] * (platform.machine() in ("x86_64", "AMD64"))]


def missing_compiler() -> str | None:
    """The name of the C++ compiler that would be run, if it is not installed."""
    return None if shutil.which(_compiler()) else _compiler()


def build(source: str) -> ctypes.CDLL:
    source = f"{_HEADER}\nnamespace treadle {{\n{source}\n}}\n"
    name = hashlib.sha256(f"{_FLAGS}{_target(_compiler())}{source}".encode()).hexdigest()[:32]
    library = Path(os.environ.get("TREADLE_CACHE_DIR") or user_cache_path("treadle")).absolute() / f"{name}.so"
    with suppress(OSError):
        return ctypes.CDLL(str(library))
    library.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=library.parent) as scratch:  # several processes may build it at once
        _run(_compiler(), "-shared", "-o", f"{scratch}/built.so", source=source)
        Path(scratch, "built.so").replace(library)
    return ctypes.CDLL(str(library))


def _compiler() -> str:
    return os.environ.get("CXX") or "c++"


@cache
def _target(compiler: str) -> list[str]:
    """The compiler's version and this processor's instruction sets, since machines can share a home folder."""
    return sorted(_run(compiler, "-dM", "-E").splitlines())


def _run(compiler: str, *arguments: str, source: str = "") -> str:
    # In a session of its own, Ctrl-C reaches only the run, which stops in good order.
    command = [compiler, *_FLAGS, *arguments, "-x", "c++", "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True, start_new_session=True)
    if done.returncode:
        raise RuntimeError(f"{compiler} exited with {done.returncode}. {done.stderr}")
    return done.stdout
