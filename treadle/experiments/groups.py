"""Which runs belong together: their environment, and a method's seeds on it."""

import json
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from engine.checkpoint.run_folder import METRICS_FILE
from engine.errors import ConfigError
from engine.notices import log
from treadle.experiments.configs import Flat, settings_of

Study = dict[str, dict[str, list[Path]]]  # run folders, by environment and method
Settings = Mapping[str, str]  # as texts, by dotted key

# These change neither what is learned nor what is measured.
_INCIDENTAL = (
    *("seed", "run.name", "run.log_every", "run.checkpoint", "run.keep_checkpoints", "run.threads", "log."),
    *("eval.every", "eval.episodes", "eval.num_envs", "eval.stop_value"),
)
_TELLING = ("policy.type", "reward_model.type")
_LONG_FLOAT = re.compile(r"(?<![^\[ ])-?\d+\.\d{7,}(e[-+]\d+)?(?![^\],])")  # a whole value, or an item of a list


def find_runs(paths: Sequence[Path]) -> list[Path]:
    """The given run folders, and those inside the other folders, each once."""
    found: dict[Path, None] = {}
    for path in paths:
        inside = [path / METRICS_FILE] if (path / METRICS_FILE).is_file() else sorted(path.rglob(METRICS_FILE))
        if not inside:
            raise ConfigError(f"{path} is not a run folder, and holds none: there is no {METRICS_FILE}.")
        found.update(dict.fromkeys(file.parent.resolve() for file in inside))
    return list(found)


def grouped(run_dirs: Sequence[Path]) -> Study:
    """Runs that differ only by seed, under the shortest label that tells the groups on each environment apart.

    A method that is tuned for each environment so has one label on all of them.
    """
    groups: dict[tuple[tuple[str, str], ...], list[Path]] = {}
    configs, every = {}, {run_dir: _texts(run_dir, flat) for run_dir, flat in settings_of(run_dirs).items()}
    # Two names on one seed are not repeats: they differ in what no config holds, such as a script's stages.
    named = {(_decisive(each), each.get("seed"), each.get("run.name")) for each in every.values()}
    renamed = {key for (key, _), count in Counter(each[:2] for each in named).items() if count > 1}
    for run_dir, settings in every.items():
        if (key := _decisive(settings)) in renamed:
            key += (("run.name", settings.get("run.name", "null")),)
        groups.setdefault(key, []).append(run_dir)
        configs[key] = {"run.name": settings.get("run.name", run_dir.name), **dict(key)}
    for members in groups.values():
        _warn_of_repeats({run_dir: every[run_dir].get("seed") for run_dir in members})
    label, study = _labeller(list(configs.values()), [dict(key) for key in configs]), Study()
    for key, config in configs.items():
        study.setdefault(config.get("env.id", ""), {})[label(config)] = groups[key]
    return study


def methods_in(study: Mapping[str, Mapping[str, object]]) -> list[str]:
    return list(dict.fromkeys(method for methods in study.values() for method in methods))


def _warn_of_repeats(seeds: Mapping[Path, str | None]) -> None:
    firsts: dict[str, Path] = {}
    for run_dir, seed in seeds.items():
        if seed is not None and (first := firsts.setdefault(seed, run_dir)) != run_dir:
            log.warning(f"{first} and {run_dir} count as two runs, but have one seed and config. Leave one out.")
            return


def _labeller(named: Sequence[Settings], configs: Sequence[Settings]) -> Callable[[Settings], str]:
    """By `run.name`, unless settings make fewer methods of the groups."""

    def kinds(label: Callable[[Settings], str], among: Sequence[Settings] = configs) -> int:
        return len({(config.get("env.id"), label(config)) for config in among})

    def name(config: Settings) -> str:
        return config["run.name"]

    candidates = [*_TELLING, *sorted({key for config in configs for key in config})]
    has_several_algorithms = len({config.get("policy.type") for config in configs}) > 1
    shown = ["policy.type"] if has_several_algorithms else []
    while not shown or kinds(partial(_label, shown, None)) < len(configs):
        shown.append(max(candidates, key=lambda key: kinds(partial(_label, [*shown, key], None))))
    digits = next((count for count in range(4, 17) if kinds(partial(_label, shown, count)) == len(configs)), None)
    label = partial(_label, shown, digits)
    names_will_do = kinds(name, named) == len(named) and len({*map(name, named)}) <= len({*map(label, configs)})
    return name if names_will_do else label


def _label(keys: Sequence[str], digits: int | None, config: Settings) -> str:
    return " ".join(f"{key}={_rounded(config.get(key, 'null'), digits)}" for key in keys)


def _decisive(settings: Mapping[str, str]) -> tuple[tuple[str, str], ...]:
    return tuple(sorted((name, text) for name, text in settings.items() if not name.startswith(_INCIDENTAL)))


def _rounded(text: str, digits: int | None) -> str:
    return text if digits is None else _LONG_FLOAT.sub(lambda found: f"{float(found[0]):.{digits}g}", text)


def _texts(run_dir: Path, flat: Flat) -> dict[str, str]:
    """A run with no config is a group of its own."""
    flat = flat or {"folder": str(run_dir)}
    texts = {name: value if isinstance(value, str) else json.dumps(value, default=str) for name, value in flat.items()}
    return {name: text for name, text in texts.items() if text != "null"}
