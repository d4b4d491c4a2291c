"""Reading the `metrics.jsonl` of run folders."""

import json
import math
import re
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

from engine.checkpoint.run_folder import CONFIG_FILE, METRICS_FILE
from engine.config.documents import read_yaml
from engine.config.schema import setting
from engine.errors import ConfigError, did_you_mean

RETURN, TRAINING_RETURN = "eval/return", "collect/return"
PRUNED_FILE = "pruned"  # empty, in the folder of a run that a sweep ended early


def series(run_dir: Path, metric: str) -> dict[int, float]:
    """By step. An evaluation's metric ends with that of the final weights."""
    names = {metric: None, _final_name(metric): None}
    return {row["env_step"]: row[name] for row in rows(run_dir) for name in names if _is_number(row.get(name))}


def has_ended(run_dir: Path) -> bool:
    """Its last row has the final evaluation. A pruned run, or one with no environment, must reach `run.env_steps`."""
    last = next(iter(deque(rows(run_dir), maxlen=1)), {})
    is_evaluated = any(name.startswith("final/") for name in last)
    if is_evaluated and not (run_dir / PRUNED_FILE).exists():
        return True
    config = read_yaml(run_dir / CONFIG_FILE) if (run_dir / CONFIG_FILE).is_file() else {}
    is_due = is_evaluated or setting(config, "env.id", "") is None
    return is_due and last.get("env_step", -1) >= setting(config, "run.env_steps", 0)


def final_value(run_dir: Path, metric: str) -> float | None:
    """The last that was logged, or for an evaluation's metric that of the final weights. None before the run's end."""
    values = list(series(run_dir, _final_name(metric)).values()) if has_ended(run_dir) else []
    return values[-1] if values else None


def _final_name(metric: str) -> str:
    return re.sub("^eval/", "final/", metric)


def learned_returns(run_dirs: Sequence[Path]) -> list[str]:
    """The metrics of any reward models' own returns, after that of the true return of the same episodes."""
    learned = [name for name in _logged(run_dirs) if re.fullmatch("reward/[^/]+/return", name)]
    return [TRAINING_RETURN, *learned] if learned else []


def unknown_metric(run_dirs: Sequence[Path], metric: str) -> ConfigError:
    logged = _logged(run_dirs)
    choices = f" Choose --metric among: {', '.join(logged)}." if logged else ""
    return ConfigError(f"No run has logged '{metric}'.{did_you_mean(metric, logged)}{choices}")


def _logged(run_dirs: Sequence[Path]) -> list[str]:
    return sorted({name for run_dir in run_dirs for row in rows(run_dir) for name in row})


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def rows(run_dir: Path) -> Iterator[dict[str, Any]]:
    """One at a time, since a long run's rows take several times the file's size."""
    path = run_dir / METRICS_FILE
    try:
        with path.open("rb") as file:
            for line, following in pairwise(chain(file, [None])):
                # A run that is going on may have written half of its last line.
                if line and line.strip() and (following or line.rstrip().endswith(b"}")):
                    row = json.loads(line)
                    if not (isinstance(row, dict) and _is_number(row.get("env_step"))):
                        raise ConfigError(f"{path} is not a run's: each of its lines should have an env_step.")
                    yield row
    except ConfigError:
        raise
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot read {path}: {error}") from None
