from pathlib import Path

from setuptools import find_packages, setup

LAYERS = ["engine", "policies", "middleware", "treadle"]
BOX2D = ["box2d>=2.3.10", "pygame-ce"]
ENVPOOL = ["envpool>=1.2"]
MINARI = ["minari[hdf5]>=0.5.4", "pillow"]  # its HDF5 storage imports Pillow without requiring it
PETTINGZOO = ["pettingzoo>=1.25", "mpe2>=1.2"]
MINIGRID = ["minigrid>=3.1"]
ONNX = ["onnx", "onnxscript"]
SWEEP = ["optuna>=4"]
VIDEO = ["imageio", "imageio-ffmpeg", "pygame-ce"]
ROBOTICS = ["gymnasium-robotics>=1.4", "mujoco<3.12"]  # on later ones, the Fetch robots fail as they are built

setup(
    name="treadle",
    version="0.1.0",
    description="A reinforcement-learning training engine built from small middleware",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.11,<3.13",  # DI-treetensor has no wheels past 3.12
    packages=[*find_packages(include=[*LAYERS, *(f"{layer}.*" for layer in LAYERS)]), "treadle.configs"],
    package_dir={"treadle.configs": "configs"},
    package_data={
        "policies.execution.native": ["*.h"],
        "treadle.configs": ["*.yaml"],
        "treadle.starter": ["*.yaml"],
        **{layer: ["*.pyi", "py.typed"] for layer in LAYERS},
    },
    install_requires=[
        "DI-treetensor>=0.5",
        "cloudpickle>=3",
        "easydict>=1.13",
        "filelock>=3.20.1",
        "gymnasium>=1.1",
        "lazy-loader>=0.4",
        "matplotlib>=3.8",
        "numba>=0.61",
        "numpy>=2",
        "platformdirs>=4",
        "plotille>=5",
        "psutil>=6",
        "pydantic>=2.9",
        "pyyaml>=6",
        "rich>=13",
        "safetensors>=0.4",
        "tensorboard>=2.18",
        "torch>=2.13",
        "typer>=0.16",
    ],
    extras_require={
        "benchmark": ["stable-baselines3>=2.9", "ale-py", "mujoco", "imageio", "opencv-python-headless"],
        "box2d": BOX2D,
        "envpool": ENVPOOL,
        "minari": MINARI,
        "minigrid": MINIGRID,
        "mujoco": ["gymnasium[mujoco]"],
        "pettingzoo": PETTINGZOO,
        "ray": ["ray>=2.52"],
        "robotics": ROBOTICS,
        "onnx": ONNX,
        "sweep": SWEEP,
        "video": VIDEO,
        "dev": [
            *BOX2D,
            *ENVPOOL,
            *MINARI,
            *MINIGRID,
            *PETTINGZOO,
            *ROBOTICS,
            *ONNX,
            *SWEEP,
            *VIDEO,
            "hypothesis",
            "import-linter",
            "mypy",
            "onnxruntime",
            "pytest",
            "pytest-xdist",
            "ray>=2.52",
            "ruff",
            "setuptools>=77",
            "types-PyYAML",
        ],
    },
    entry_points={"console_scripts": ["treadle = treadle.cli:main"]},
)
