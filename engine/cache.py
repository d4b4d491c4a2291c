"""Where Treadle keeps what belongs to a user, and to no one run."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def cache_folder() -> Path:
    return Path(os.environ.get("TREADLE_CACHE_DIR") or user_cache_path("treadle")).absolute()
