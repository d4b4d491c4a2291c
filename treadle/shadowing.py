"""A user's `engine.py`, `policies.py` or `middleware.py` can take the place of Treadle's package of that name."""

import sys
from importlib.util import find_spec
from pathlib import Path


def refuse_shadowed_packages() -> None:
    home = Path(__file__).resolve().parents[1]
    for package in ("engine", "policies", "middleware"):
        spec = find_spec(package)
        if spec and spec.origin and Path(spec.origin).resolve().parents[1] != home:
            message = f"Your {spec.origin} has the same name as Treadle's package '{package}' and hides it. Rename it."
            if sys.argv[0] == "-m" or Path(sys.argv[0]).stem == "treadle":
                print(f"Error: {message}", file=sys.stderr)
                raise SystemExit(2)
            raise ImportError(message)
