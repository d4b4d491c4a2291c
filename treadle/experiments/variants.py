"""From `key=a,b,c` to a checked config for each value and seed. No torch, so that mistakes show at once."""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import yaml

from engine.config.schema import EvalSettings, RunSettings, group
from engine.errors import ConfigError
from treadle.config.load import UnusedDataError, check_has_data, load_config
from treadle.config.typed import Config
from treadle.experiments.configs import warn_of_unequal_lengths

MOST_RUNS = 1_000
_CURVE_POINTS = 20


@dataclass
class Variant:
    label: str  # the preset, if there are several, and the assignments that set it apart
    method: str  # the same without the environment
    configs: list[Config]  # one for each seed
    cluster: RunSettings | None  # if its runs are to be spread over Ray

    @property
    def env(self) -> str:
        return str(self.configs[0].env.id)


def variants_of(presets: str, assignments: Sequence[str], seeds: int) -> list[Variant]:
    """Every combination of the presets or files, and of the values given. Seeds count up from the config's."""
    names, choices = _presets_in(presets), [choices_in(assignment) for assignment in assignments]
    if (runs := seeds * len(names) * math.prod(map(len, choices))) > MOST_RUNS:
        raise ConfigError(f"That is {runs:,} runs, and the limit for one comparison is {MOST_RUNS:,}.")
    if runs == seeds:
        raise ConfigError(
            "Give several presets, or one key several values, with commas between: ppo,dqn or reward_model=none,rnd."
        )
    _check_keys_vary_once(choices)
    variants = []
    for (preset, name), chosen in product(names.items(), product(*choices)):
        varied = [each for each, among in zip(chosen, choices, strict=True) if len(among) > 1]
        shown = [name] if len(names) > 1 else []
        label, method = " ".join(shown + varied), " ".join(shown + [each for each in varied if _key(each) != "env.id"])
        try:
            configs = seeded_configs(preset, chosen, seeds)
        except ConfigError as error:
            raise ConfigError(f"With {label}: {error}") from None
        variants.append(Variant(label, method or name, configs, cluster_of(preset, chosen)))
    _check_apart(variants)
    steps: dict[str, dict[str, object]] = {}
    for variant in variants:
        steps.setdefault(variant.env, {})[variant.method] = variant.configs[0].run.env_steps
    warn_of_unequal_lengths(steps)
    if not any("data" in variant.configs[0] for variant in variants):
        load_config(next(iter(names)), *(among[0] for among in choices))  # which refuses data that none of them reads
    return variants


def _presets_in(text: str) -> dict[str, str]:
    """Each preset or file, with a name for it. A file's own name may hold a comma."""
    given = [text] if os.path.isfile(os.path.expanduser(text)) else [each.strip() for each in text.split(",")]  # noqa: PTH111, PTH113 (Path's raise on odd names)
    if "" in given or len(set(given)) < len(given):
        raise ConfigError(f"'{text}' should name each preset or file once, with commas and no spaces between.")
    stems = [Path(each).stem for each in given]
    return {each: stem if stems.count(stem) == 1 else each for each, stem in zip(given, stems, strict=True)}


def _key(assignment: str) -> str:
    key = assignment.partition("=")[0].strip()
    return "env.id" if key == "env" else key


def _check_keys_vary_once(choices: Sequence[Sequence[str]]) -> None:
    varied = [_key(among[0]) for among in choices if len(among) > 1]
    if twice := [key for key in varied if varied.count(key) > 1]:
        raise ConfigError(f"{twice[0]} is given twice. Put all its values in one list.")


def choices_in(assignment: str) -> list[str]:
    """Commas inside brackets or quotes belong to one value."""
    key, _, text = assignment.partition("=")
    try:
        sequence: Any = yaml.compose(listed := f"[{text}]")
    except (yaml.YAMLError, RecursionError):
        return [assignment]
    values = [listed[node.start_mark.index : node.end_mark.index] for node in sequence.value]
    if len(values) < 2:
        return [assignment]
    if key.strip() == "seed":
        raise ConfigError("Every value runs on the same seeds. Give their number with --seeds, and the first as seed=.")
    if any(re.fullmatch(r"0\d\d", value) for value in values):
        raise ConfigError(f"In {assignment}, commas separate the values to compare. Write a thousand as 1_000.")
    return [f"{key}={value}" for value in values]


def variant_config(preset: str, assignments: Sequence[str], **changes: object) -> Config:
    """A cluster that spreads the runs is no part of any one of them."""
    cfg = _loaded(preset, assignments, **changes)
    if _cluster_in(cfg):
        cfg.run.cluster, cfg.run.restarts = None, RunSettings().restarts
    return cfg


def cluster_of(preset: str, assignments: Sequence[str]) -> RunSettings | None:
    return _cluster_in(_loaded(preset, assignments))


def _cluster_in(cfg: Config) -> RunSettings | None:
    """Where a run has several processes, `run.cluster` places those, and does not spread whole runs."""
    run = group(cfg, "run", RunSettings)
    return run if run.cluster and run.processes == 1 else None


def _loaded(preset: str, assignments: Sequence[str], **changes: object) -> Config:
    try:
        return load_config(preset, *assignments, **changes)
    except UnusedDataError:  # the demonstrations are for another of the values
        return load_config(preset, *assignments, data=None, **changes)


def seeded_configs(preset: str, assignments: Sequence[str], seeds: int) -> list[Config]:
    first, changes = variant_config(preset, assignments), {}
    check_has_data(first)
    if first.env.id is None:
        raise ConfigError("without env.id there is no return to compare.")
    is_given = any(assignment.strip().startswith("eval.every") for assignment in assignments)
    if first.eval.every == EvalSettings().every and not is_given:
        changes["eval.every"] = max(first.run.env_steps // _CURVE_POINTS, 1)
    return [variant_config(preset, assignments, seed=first.seed + index, **changes) for index in range(seeds)]


def _check_apart(variants: Sequence[Variant]) -> None:
    labels: dict[str, str] = {}
    for variant in variants:
        if (whole := repr(variant.configs[0])) in labels:
            raise ConfigError(f"{labels[whole]} and {variant.label} come to the same config. Take one out.")
        labels[whole] = variant.label
    places = [each.cluster and (each.cluster.cluster, each.cluster.device, each.cluster.threads) for each in variants]
    if other := next((each for each, place in zip(variants, places, strict=True) if place != places[0]), None):
        raise ConfigError(
            f"{variants[0].label} and {other.label} cannot be spread over one cluster. Give them the same run.cluster, "
            "run.device and run.threads, and processes for their roles in both or neither."
        )


def check_share_environments(variants: Sequence[Variant]) -> None:
    """Scores can be pooled only if every method runs on every environment."""
    pairs = {(variant.method, variant.env) for variant in variants}
    for one, other in product(variants, variants):
        if (one.method, other.env) not in pairs:
            raise ConfigError(
                f"--aggregate needs every method on every environment, and {one.method} does not run on {other.env}. "
                "Name the environments, as in env.id=A,B. For presets that are each tuned for one, leave --aggregate "
                "out here, and give it to `treadle plot` afterwards."
            )
