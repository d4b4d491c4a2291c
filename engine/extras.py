"""Importing what only some users need."""

import importlib
from types import ModuleType

from engine.errors import ConfigError

_PACKAGES = {
    "box2d": "'box2d>=2.3.10' pygame-ce",
    "envpool": "'envpool>=1.2'",
    "minari": "'minari[hdf5]>=0.5.4' pillow",
    "minigrid": "'minigrid>=3.1'",
    "mujoco": "'gymnasium[mujoco]'",
    "onnx": "onnx onnxscript",
    "pettingzoo": "'pettingzoo>=1.25' 'mpe2>=1.2'",
    "ray": "'ray>=2.52'",
    "robotics": "'gymnasium-robotics>=1.4' 'mujoco<3.12'",
    "sweep": "'optuna>=4'",
    "video": "imageio imageio-ffmpeg pygame-ce",
}


def install_command(extra: str) -> str:
    return f"pip install {_PACKAGES[extra]}"


def import_extra(module: str, needed_by: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(f"{needed_by} needs {module} ({error}). Run: {install_command(extra)}") from None
