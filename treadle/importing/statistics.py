"""VecNormalize's statistics, from a file of plain arrays that the user exports. Its own file is a pickle."""

import json
import zipfile
from pathlib import Path
from urllib.parse import quote

import numpy as np
import torch

from engine.errors import ConfigError
from treadle.importing.archive import Archive, Tensors
from treadle.importing.arguments import Settings
from treadle.importing.fitting import Input, Inputs
from treadle.importing.learning import ON_POLICY
from treadle.importing.report import Report

HOW = (
    "Where Stable-Baselines3 is installed, and `env` is the VecNormalize, run `numpy.savez('stats.npz', "
    "**vars(env.obs_rms), return_var=env.ret_rms.var, norm_reward=env.norm_reward, clip_obs=env.clip_obs, "
    "epsilon=env.epsilon)`, and import with --vecnormalize stats.npz."
)
_CLIP, _EPSILON = 10.0, 1e-8  # Treadle's, and VecNormalize's defaults
_MOMENTS = ("mean", "var", "count")
_SCALARS = ("return_var", "norm_reward", "clip_obs", "epsilon")

Arrays = dict[str, np.ndarray]


def ask_for_statistics(source: Path, algorithm: str, archive: Archive, report: Report) -> None:
    """For a model that came without any."""
    folders = (source.parent, source.with_suffix(""))  # the Zoo keeps them in a folder of the model's name
    beside = [path for folder in folders for path in sorted(folder.glob("*.pkl")) if "norm" in path.name.lower()]
    consequence = "If it normalised observations, this agent gets them raw and acts badly."
    # Only VecNormalize makes an on-policy model keep its raw observations. The others always do.
    if algorithm in ON_POLICY and archive.data.get("_last_original_obs") is not None:
        report.warnings.append(f"The model was trained under VecNormalize. {consequence} {HOW}")
    elif beside and (algorithm not in ON_POLICY or archive.data.get("_last_obs") is None):
        report.warnings.append(f"{beside[0]} suggests that the model had VecNormalize. {consequence} {HOW}")
    elif algorithm not in ON_POLICY:
        report.notes.append("The model does not show whether it had VecNormalize. If so, import with --vecnormalize.")


def read_statistics(path: Path, inputs: Inputs, archive: Archive, report: Report) -> tuple[Settings, Tensors]:
    """The settings `policy.normalize`, and the weights of the policy's normaliser."""
    arrays, weights = _arrays(path), Tensors()
    boxes = {key: each for key, each in inputs.items() if each.saved.kind == "Box" and not each.is_scaled}
    wanted = [f"{name}{_suffix(key)}" for key in boxes for name in _MOMENTS]
    if unknown := sorted(arrays.keys() - {*wanted, *_SCALARS}):
        raise ConfigError(f"{path} holds {unknown[0]}. For this model it can hold {', '.join([*wanted, *_SCALARS])}.")
    if faulty := [name for name in arrays if name.partition(".")[0] not in ("mean", "var") and arrays[name].size != 1]:
        raise ConfigError(f"In {path}, {faulty[0]} should be one number.")
    numbers = {name: each.item() for name, each in arrays.items() if each.size == 1}
    steps = archive.data.get("num_timesteps")
    count = max(steps, 1) if isinstance(steps, int) else 1
    if has_observations := any(name in arrays for name in wanted):
        if (clip := numbers.get("clip_obs", _CLIP)) != _CLIP:
            raise ConfigError(f"{path} has clip_obs={clip:g}. Treadle clips at 10, and so would give other actions.")
        for key, part in boxes.items():
            mean, variance = (_in_our_order(path, arrays, f"{name}{_suffix(key)}", part) for name in ("mean", "var"))
            variance = variance + numbers.get("epsilon", _EPSILON) - _EPSILON
            name = "obs" if key is None else f"obs/{quote(key, safe='')}"
            weights |= _moments(name, numbers.get(f"count{_suffix(key)}", count), mean, variance)
    if has_rewards := "return_var" in numbers and bool(numbers.get("norm_reward", True)):
        # With a mean of 0, the root mean square that Treadle divides by is the deviation that the critic knows.
        weights |= _moments("returns", count, np.zeros(()), np.array(numbers["return_var"] + _EPSILON))
    elif numbers.get("norm_reward", True):
        report.notes.append(f"{path} has no return_var, so rewards stay raw. A critic of scaled ones must adapt.")
    if not weights:
        raise ConfigError(f"{path} holds no statistics. {HOW}")
    return {"policy.normalize.observations": has_observations, "policy.normalize.rewards": has_rewards}, weights


def _arrays(path: Path) -> Arrays:
    if path.suffix.lower() not in (".npz", ".json"):
        raise ConfigError(f"--vecnormalize takes an .npz or a .json, and never unpickles {path}. {HOW}")
    try:
        if path.suffix.lower() == ".json":
            given = dict(json.loads(path.read_bytes()))
        else:
            with path.open("rb") as file:
                given = dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
        arrays = {str(name): np.asarray(value, np.float64) for name, value in given.items()}
    except (OSError, ValueError, TypeError, EOFError, RecursionError, zipfile.BadZipFile) as error:
        raise ConfigError(f"Cannot read {path} as named arrays of numbers: {error}") from None
    for name, each in arrays.items():
        if not np.isfinite(each).all() or (not name.startswith("mean") and (each < 0).any()):
            raise ConfigError(f"In {path}, {name} is negative or not finite.")
    return arrays


def _in_our_order(path: Path, arrays: Arrays, name: str, part: Input) -> np.ndarray:
    if name not in arrays:
        raise ConfigError(f"{path} has no {name}. Treadle normalises every Box of an observation, or none.")
    given = arrays[name]
    if given.shape == part.shape[1:] != part.places.shape:
        raise ConfigError(
            f"In {path}, {name} is of one frame, so the model's stacks began with normalised zeros. Treadle "
            "normalises after stacking, and would give other actions as an episode starts."
        )
    if given.shape != part.places.shape:
        raise ConfigError(f"In {path}, {name} has the shape {list(given.shape)}, but the model sees {part.saved}.")
    return given.ravel()[np.argsort(part.places, axis=None)].reshape(part.shape)


def _moments(name: str, count: float, mean: np.ndarray, variance: np.ndarray) -> Tensors:
    values = {
        "count": torch.tensor(max(round(count), 1)),
        "mean": torch.tensor(mean),
        "variance": torch.tensor(variance),
    }
    return {f"normalizer/{name}/{key}": value for key, value in values.items()}


def _suffix(key: str | None) -> str:
    return "" if key is None else f".{key}"
