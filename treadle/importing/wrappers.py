"""From the Zoo's `env_wrapper` to `env.wrappers`. No wrapper is imported."""

import sys
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path

import gymnasium as gym

from treadle.importing.arguments import Arguments, Settings
from treadle.importing.literals import class_name

_OF_SB3 = ("stable_baselines3", "sb3_contrib", "rl_zoo3", "utils")  # the last is the Zoo's older name
_GYMNASIUM = ("gymnasium.wrappers.", "gym.wrappers.")


def atari_wrappers(options: Mapping[str, object]) -> list[Settings]:
    """What Stable-Baselines3's AtariWrapper does with these arguments."""
    own = {name: value for name, value in options.items() if name != "clip_reward"}
    frames: Settings = {"type": "treadle.importing.atari:AtariFrames", "kwargs": own}
    clip: Settings = {"type": "ClipReward", "kwargs": {"min_reward": -1, "max_reward": 1}}
    return [frames, clip] if options.get("clip_reward", True) else [frames]


def listed_wrappers(given: Arguments) -> list[Settings]:
    wrappers = []
    for name, options in _entries(given, "env_wrapper"):
        if class_name(name) == "AtariWrapper":
            wrappers += _atari(given, options)
        elif (own := _own_name(name)) is None:
            advice = "left out; env.wrappers takes any wrapper as module:Name"
            given.report.lacks("env_wrapper", f"{name} {options or ''}".strip(), advice)
        elif own == "ResizeObservation" and isinstance(side := options.get("shape"), int):  # before Gymnasium 1.0
            wrappers.append({"type": own, "kwargs": {"shape": [side, side]}})
        else:
            wrappers.append({"type": own, "kwargs": options})
    return wrappers


def stacked_frames(given: Arguments) -> int:
    """By `frame_stack`, or by the one vector wrapper that has an equivalent."""
    frames = given.count("frame_stack", 1)
    for name, options in _entries(given, "vec_env_wrapper"):
        if class_name(name) == "VecFrameStack" and frames == 1:
            frames = Arguments(options, given.report, "VecFrameStack.").count("n_stack", 1)
        else:
            given.report.lacks("vec_env_wrapper", f"{name} {options or ''}".strip())
    return frames


def _entries(given: Arguments, key: str) -> Iterator[tuple[str, dict[str, object]]]:
    listed = given.get(key, [])
    for entry in listed if isinstance(listed, list) else [listed]:
        name, options = next(iter(entry.items())) if isinstance(entry, dict) and len(entry) == 1 else (entry, None)
        if not (isinstance(name, str) and isinstance(options, dict | None)):
            raise given.wrong(key, "a list of names, each alone or with a mapping of arguments under it")
        yield name, options or {}


def _atari(given: Arguments, options: dict[str, object]) -> list[Settings]:
    known = ("noop_max", "frame_skip", "screen_size", "terminal_on_life_loss", "clip_reward")
    for name in [name for name in options if name not in known and options[name]]:
        given.report.lacks(f"env_wrapper.AtariWrapper.{name}", options[name])
    return atari_wrappers({name: options[name] for name in known if name in options})


def _own_name(name: str) -> str | None:
    """None for one that Treadle would not find, or that belongs to the library that the user is leaving."""
    module, _, kind = name.rpartition(".")
    package = module.partition(".")[0]
    if name.startswith(_GYMNASIUM):
        kind = kind.replace("GrayScale", "Grayscale")  # its name before Gymnasium 1.0
        return kind if kind in gym.wrappers.__all__ else None
    if not all(map(str.isidentifier, name.split("."))) or package in ("", *_OF_SB3, *sys.stdlib_module_names):
        return None
    is_here = any(path.exists() for path in (Path(package), Path(f"{package}.py")))
    return f"{module}:{kind}" if is_here or package in sys.modules or find_spec(package) else None
