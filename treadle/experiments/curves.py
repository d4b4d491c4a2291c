"""Learning curves from run folders: which runs belong together, and what their seeds say as a group. No torch."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from engine.checkpoint.run_folder import CONFIG_FILE, METRICS_FILE
from engine.config.documents import read_yaml
from engine.data.columns import leaves
from engine.errors import ConfigError, did_you_mean

RETURN, TRAINING_RETURN = "eval/return", "collect/return"
_MOST_POINTS = 200
_RESAMPLES = 2_000
# These do not change what is learned.
_INCIDENTAL = ("seed", "run.name", "run.log_every", "run.checkpoint", "run.keep_checkpoints", "run.threads", "eval.")
_TELLING = ("env.id", "policy.type", "reward_model.type")
_LONG_FLOAT = re.compile(r"(?<![^\[ ])-?\d+\.\d{7,}(e[-+]\d+)?(?![^\],])")  # a whole value, or an item of a list


class Curve(NamedTuple):
    steps: np.ndarray
    middle: np.ndarray  # the interquartile mean over runs
    low: np.ndarray  # its 95% bootstrap interval
    high: np.ndarray
    runs: int


def interquartile_mean(values: np.ndarray) -> np.ndarray:
    """Along the last axis. A value that lies partly in the middle half counts by that part."""
    edges = np.clip(np.linspace(0, 1, values.shape[-1] + 1), 0.25, 0.75)
    return np.sort(values, axis=-1) @ (2 * np.diff(edges))


def find_runs(paths: Sequence[Path]) -> list[Path]:
    """The given run folders, and those inside the other folders, each once."""
    found: dict[Path, None] = {}
    for path in paths:
        inside = [path / METRICS_FILE] if (path / METRICS_FILE).is_file() else sorted(path.rglob(METRICS_FILE))
        if not inside:
            raise ConfigError(f"{path} is not a run folder, and holds none: there is no {METRICS_FILE}.")
        found.update(dict.fromkeys(file.parent.resolve() for file in inside))
    return list(found)


def grouped(run_dirs: Sequence[Path]) -> dict[str, list[Path]]:
    """Runs that differ only by seed, under a label with the fewest settings that tell the groups apart."""
    groups: dict[tuple[tuple[str, str], ...], list[Path]] = {}
    names, every = {}, {run_dir: _settings(run_dir) for run_dir in run_dirs}
    # Two names on one seed are not repeats: they differ in what no config holds, such as a script's stages.
    named = {(_decisive(each), each.get("seed"), each.get("run.name")) for each in every.values()}
    renamed = {key for (key, _), count in Counter(each[:2] for each in named).items() if count > 1}
    for run_dir, settings in every.items():
        if (key := _decisive(settings)) in renamed:
            key += (("run.name", settings.get("run.name", "null")),)
        groups.setdefault(key, []).append(run_dir)
        names[key] = settings.get("run.name", run_dir.name)
    if len(set(names.values())) == len(groups):
        return {names[key]: members for key, members in groups.items()}
    configs, shown = [dict(key) for key in groups], list[str]()

    def label(config: Mapping[str, str], keys: Sequence[str], digits: int | None = None) -> str:
        return " ".join(f"{key}={_rounded(config.get(key, 'null'), digits)}" for key in keys)

    def kinds(keys: Sequence[str], digits: int | None = None) -> int:
        return len({label(config, keys, digits) for config in configs})

    candidates = [*_TELLING, *sorted({key for config in configs for key in config})]
    while kinds(shown) < len(configs):
        shown.append(max(candidates, key=lambda key: kinds([*shown, key])))
    digits = next((count for count in range(4, 17) if kinds(shown, count) == len(configs)), None)
    return {label(config, shown, digits): members for config, members in zip(configs, groups.values(), strict=True)}


def curve(run_dirs: Sequence[Path], metric: str = RETURN) -> Curve | None:
    """None if no run logged it. A run that stopped early keeps its last value."""
    names = (RETURN, "final/return") if metric == RETURN else (metric,)
    series = [
        {row["env_step"]: row[name] for row in _rows(run_dir) for name in names if _is_number(row.get(name))}
        for run_dir in run_dirs
    ]
    if not (series := [each for each in series if each]):
        return None
    steps = np.unique([step for each in series for step in each])
    if len(steps) > _MOST_POINTS:
        steps = np.linspace(steps[0], steps[-1], _MOST_POINTS)
    values = np.array([np.interp(steps, list(each), list(each.values())) for each in series]).T
    draws = np.random.default_rng(0).integers(len(series), size=(_RESAMPLES, len(series)))
    low, high = np.transpose([np.percentile(interquartile_mean(at[draws]), [2.5, 97.5]) for at in values])
    return Curve(steps, interquartile_mean(values), low, high, len(series))


def curves(groups: Mapping[str, Sequence[Path]], metric: str = RETURN) -> dict[str, Curve | None]:
    return {label: curve(run_dirs, metric) for label, run_dirs in groups.items()}


def learned_returns(run_dirs: Sequence[Path]) -> list[str]:
    """The metrics of any reward models' own returns, after that of the true return of the same episodes."""
    learned = [name for name in _logged(run_dirs) if re.fullmatch("reward/[^/]+/return", name)]
    return [TRAINING_RETURN, *learned] if learned else []


def unknown_metric(run_dirs: Sequence[Path], metric: str) -> ConfigError:
    logged = _logged(run_dirs)
    choices = f" Choose --metric among: {', '.join(logged)}." if logged else ""
    return ConfigError(f"No run has logged '{metric}'.{did_you_mean(metric, logged)}{choices}")


def _logged(run_dirs: Sequence[Path]) -> list[str]:
    return sorted({name for run_dir in run_dirs for row in _rows(run_dir) for name in row})


def _decisive(settings: Mapping[str, str]) -> tuple[tuple[str, str], ...]:
    return tuple(sorted((name, text) for name, text in settings.items() if not name.startswith(_INCIDENTAL)))


def _rounded(text: str, digits: int | None) -> str:
    return text if digits is None else _LONG_FLOAT.sub(lambda found: f"{float(found[0]):.{digits}g}", text)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _settings(run_dir: Path) -> dict[str, str]:
    """A run with no config is a group of its own."""
    if not (run_dir / CONFIG_FILE).is_file():
        return {"folder": str(run_dir)}
    flat = {".".join(map(str, path)): value for path, value in leaves(read_yaml(run_dir / CONFIG_FILE))}
    texts = {name: value if isinstance(value, str) else json.dumps(value, default=str) for name, value in flat.items()}
    return {name: text for name, text in texts.items() if text != "null"}


def _rows(run_dir: Path) -> Iterator[dict[str, Any]]:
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
