"""A block of an RL Zoo file as a config."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from gymnasium import Space, spaces

from engine import Task, make_envs
from engine.config import documents
from engine.config.env_settings import EnvSettings
from engine.envs.spaces import leaf_spaces
from engine.errors import ConfigError
from policies.networks.images import is_image
from policies.networks.outputs import centre_and_radius
from treadle.importing.arguments import Arguments, Settings
from treadle.importing.fitting import without_masks
from treadle.importing.learning import LEARNING_RATES, learning_settings
from treadle.importing.literals import Code
from treadle.importing.networks import described_network, initial_deviation
from treadle.importing.overrides import Overrides
from treadle.importing.report import Report, printable
from treadle.importing.wrappers import atari_wrappers, listed_wrappers, stacked_frames
from treadle.importing.zoo_file import read_block
from treadle.outputs import check_format

_GROUPS = ("seed", "env", "run", "eval", "policy")  # in a file's order, before any others


def import_block(source: Path, assignments: Sequence[str], out: Path | None) -> tuple[Path, Report]:
    """Write the config, which is checked first, to a new file."""
    check_format(out, (".yaml", ".yml"))
    overrides, report = Overrides(assignments), Report()
    algorithm = _algorithm(source, overrides)
    is_atari = EnvSettings(id=overrides.env_id).names_atari or "Deterministic-v" in overrides.env_id
    name, block = read_block(source, overrides.env_id, is_atari)
    try:
        settings = _settings(algorithm, Arguments(block, report), overrides)
        overrides.config(settings)
    except ConfigError as error:
        raise ConfigError(f"In the block {name} of {source}: {error}") from None
    nested = overrides.over(settings)
    title = printable(f"{algorithm.upper()} on {overrides.env_id}, from the block {name} of {source.name}")
    comments = "".join(f"# {line}\n" for line in [title, *report.lines()])
    text = comments + documents.to_yaml({group: nested[group] for group in _GROUPS if group in nested} | nested)
    out = out or Path(re.sub(r"[^\w.-]", "-", f"{algorithm}-{overrides.env_id}.yaml"))
    _write_new(out, text)
    return out, report


def _algorithm(source: Path, overrides: Overrides) -> str:
    """The Zoo names each file after its algorithm."""
    algorithm = str(overrides.algorithm or source.stem)
    if algorithm not in LEARNING_RATES:
        problem = (
            f"policy.type={algorithm} cannot be imported" if overrides.algorithm else f"{source} needs policy.type"
        )
        raise ConfigError(f"{problem}. Set it to the file's algorithm, one of {', '.join(LEARNING_RATES)}.")
    return algorithm


def _settings(algorithm: str, given: Arguments, overrides: Overrides) -> Settings:
    settings = _environment(given, overrides)
    if given.get("n_timesteps") is None and overrides.get("run.env_steps") is None:
        raise ConfigError("there is no n_timesteps. Add it, or give run.env_steps.")
    settings["run.env_steps"] = given.count("n_timesteps", 1)
    if given.get("seed") is not None:
        settings["seed"] = given.count("seed", 0, least=0)
    found, masks = _probe(overrides, given.report)
    settings |= masks
    images = found and any(is_image(leaf) for _, leaf in leaf_spaces(found[0]))
    settings |= learning_settings(algorithm, given) | described_network(algorithm, given, bool(images))
    if found is not None:
        radius = _radius(found[1])
    else:  # only continuous actions have a use for these
        has_std = given.flag("use_sde", False) or given.group("policy_kwargs").get("log_std_init") is not None
        radius = 1.0 if has_std else None
    settings |= initial_deviation(algorithm, given, radius) | _normalization(given, found and found[0])
    given.list_unread()
    return settings


def _environment(given: Arguments, overrides: Overrides) -> Settings:
    settings: Settings = {"env.id": overrides.env_id}
    if given.get("env_kwargs") is not None:
        kwargs = given.group("env_kwargs")
        for name in kwargs.names():
            if _holds_code(kwargs.get(name)):
                kwargs.lacks(name, "it would have to be evaluated")
        settings["env.kwargs"] = {
            name: kwargs.get(name) for name in kwargs.names() if not _holds_code(kwargs.get(name))
        }
    wrappers, frames = listed_wrappers(given), stacked_frames(given)
    if overrides.get("env.type") == "envpool" and (wrappers, frames) == (atari_wrappers({}), 4):
        given.report.notes.append("EnvPool's own preprocessing takes the place of AtariWrapper and frame_stack.")
        return settings | {"env.kwargs": {"episodic_life": True, "reward_clip": True}}
    if wrappers:
        settings["env.wrappers"] = wrappers
    if frames > 1 and overrides.get("env.frame_stack") != 1:
        settings |= {"env.frame_stack": frames, "env.frame_padding": "zeros"}
    return settings


def _holds_code(value: object) -> bool:
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return isinstance(value, Code) or any(map(_holds_code, parts))


def _probe(overrides: Overrides, report: Report) -> tuple[tuple[Space, Space] | None, Settings]:
    """The spaces of the environment that the user named, and what it needs. No text of the file is run to build it."""
    bare = overrides.one_environment({})
    try:
        with Task().start(bare):
            envs = make_envs(bare, evaluation=True)
            return (envs.own_observation_space, envs.action_space), without_masks(envs, report)
    except ConfigError as error:
        report.warnings.append(
            f"The environment cannot be built here, so its actions are taken to span -1 to 1. {error}"
        )
        return None, {}


def _radius(space: Space) -> float | None:
    return float(np.exp(np.log(centre_and_radius(space)[1]).mean())) if isinstance(space, spaces.Box) else None


def _normalization(given: Arguments, space: Space | None) -> Settings:
    if isinstance(value := given.get("normalize", False), bool) or value in ("True", "False"):
        observations = rewards = value in (True, "True")
    else:
        options = given.group("normalize")
        observations, rewards = options.flag("norm_obs", True), options.flag("norm_reward", True)
        options.only("clip_obs", 10, "observations are clipped at 10 deviations")
        options.only("gamma", given.number("gamma", 0.99), "returns are discounted by policy.discount_factor")
    has_numbers = space is None or any(
        isinstance(leaf, spaces.Box) and not is_image(leaf) for _, leaf in leaf_spaces(space)
    )
    # A wrapper may yet turn such observations into numbers, and `auto` looks at what it gives.
    return {
        "policy.normalize.observations": observations if has_numbers or not observations else "auto",
        "policy.normalize.rewards": rewards,
    }


def _write_new(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if os.path.lexists(path):
            raise ConfigError(f"{path} exists already. Choose another --out, or remove it.")
        file = path.open("x", encoding="utf-8")
        try:
            with file:
                file.write(text)
        except OSError:
            path.unlink()
            raise
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None
