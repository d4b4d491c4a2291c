"""From `key=a,b,c` to a checked config for each value and seed. No torch, so that mistakes show at once."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import yaml

from engine.config.schema import EvalSettings
from engine.errors import ConfigError
from treadle.config.load import UnusedDataError, check_has_data, load_config
from treadle.config.typed import Config

MOST_RUNS = 1_000
_CURVE_POINTS = 20


@dataclass
class Variant:
    label: str  # the assignments that set it apart
    configs: list[Config]  # one for each seed


def variants_of(preset: str, assignments: Sequence[str], seeds: int) -> list[Variant]:
    """Every combination of the values given. Seeds count up from the config's."""
    choices = [choices_in(assignment) for assignment in assignments]
    if (runs := seeds * math.prod(map(len, choices))) > MOST_RUNS:
        raise ConfigError(f"That is {runs:,} runs, and the limit for one comparison is {MOST_RUNS:,}.")
    if runs == seeds:
        raise ConfigError("Give one key several values, with commas between, as in reward_model.type=none,rnd.")
    variants = []
    for chosen in product(*choices):
        label = " ".join(each for each, among in zip(chosen, choices, strict=True) if len(among) > 1)
        try:
            variants.append(Variant(label, seeded_configs(preset, chosen, seeds)))
        except ConfigError as error:
            raise ConfigError(f"With {label}: {error}") from None
    _check_apart(variants)
    if not any("data" in variant.configs[0] for variant in variants):
        load_config(preset, *(among[0] for among in choices))  # which refuses data that none of them reads
    return variants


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
