"""Which of the user's files go to a cluster's other machines."""

import sys
import sysconfig
from pathlib import Path

from engine.config.trust import PACKAGES

# To Ray, ".*" would match the folder itself.
EXCLUDED = [".[a-zA-Z0-9_]*", "/runs/", "__pycache__/", "venv/", "checkpoints/", "events.out.tfevents.*"]


def folder_to_upload(script: Path | None) -> Path | None:
    """The current folder if the run uses code in it, or else the script's. None if all its code is installed."""
    folder = Path.cwd().resolve()
    if script is not None:
        return folder if script.is_relative_to(folder) else script.parent
    installed = [Path(sysconfig.get_path(kind)).resolve() for kind in ("stdlib", "purelib", "platlib", "scripts")]
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if name.partition(".")[0] not in PACKAGES and isinstance(file, str) and Path(file).is_absolute():
            path = Path(file).resolve()
            if path.is_relative_to(folder) and not any(map(path.is_relative_to, installed)):
                return folder
    return None
