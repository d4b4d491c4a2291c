"""A program that runs `treadle` commands, one for each argument, without what Windows or macOS lacks.

It also holds them to Windows' rules for files, and to naming the encoding of any text that they read or write.
"""

import os
import re
import select
import shlex
import signal
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import filelock  # noqa: F401 (it chooses its kind of lock as it is imported)
import psutil

LACKING = {
    os: "fork killpg setsid setpgid getpgid memfd_create sched_getaffinity pwrite pread posix_fallocate O_ASYNC mkfifo",
    select: "poll epoll POLLIN",
    signal: "SIGKILL SIGHUP SIGUSR1 SIGALRM SIGIO alarm setitimer pthread_sigmask",
}


def keep_windows_rules(event, arguments):
    if event not in ("open", "os.mkdir", "os.rename", "os.remove", "shutil.rmtree"):
        return
    for given in arguments[: 2 if event == "os.rename" else 1]:
        if isinstance(given, int) or not (path := Path(os.fsdecode(given)).absolute()).is_relative_to(Path.cwd()):
            continue
        assert not re.search(r'[<>:"|?*]|[. ]$', path.name), f"Windows allows no name like {path}"
        if event in ("os.rename", "os.remove", "shutil.rmtree") and path.exists():
            process = psutil.Process()
            held = [each.path for each in [*process.open_files(), *process.memory_maps()]]
            assert not any(each == str(path) or each.startswith(f"{path}/") for each in held), f"{path} is open"


def main():
    for module, names in LACKING.items():
        for name in names.split():
            vars(module).pop(name, None)  # some builds of Python lack a few already
    import torch  # noqa: F401 (its build for Linux imports the modules below)

    sys.modules.update(dict.fromkeys(["fcntl", "termios", "pty", "grp"]))
    warnings.filterwarnings("error", category=EncodingWarning, module=r"(engine|policies|middleware|treadle)\.")
    sys.addaudithook(keep_windows_rules)

    from engine.checkpoint import run_folder
    from treadle.cli.commands import app

    run_folder.sys = SimpleNamespace(platform="win32")
    for command in sys.argv[1:]:
        assert not app(shlex.split(command), standalone_mode=False), command


if __name__ == "__main__":
    main()
