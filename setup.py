import tomllib
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
LAYERS = ["engine", "policies", "middleware", "treadle"]
EXTRAS = tomllib.loads((HERE / "engine" / "extras.toml").read_text(encoding="utf-8"))
# Where an extra has builds. Elsewhere `dev` leaves it out, and its tests are skipped.
BUILT_FOR = {"box2d": "python_version < '3.14' and platform_machine != 'aarch64'"}
TESTED = [
    f"{package}; {BUILT_FOR[extra]}" if extra in BUILT_FOR else package
    for extra, packages in EXTRAS.items()
    if extra != "minatar"
    for package in packages
]

setup(
    name="treadle",
    version="0.2.0",
    description="A reinforcement-learning training engine built from small middleware",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.11",
    packages=[*find_packages(include=[*LAYERS, *(f"{layer}.*" for layer in LAYERS)]), "treadle.configs"],
    package_dir={"treadle.configs": "configs"},
    package_data={
        "engine.compiler.native": ["*.h"],
        "middleware.reward_models.preferences": ["page/*"],
        "treadle.configs": ["*.yaml"],
        "treadle.starter": ["*.yaml", "*.txt"],
        **{layer: ["*.pyi", "*.toml", "py.typed"] for layer in LAYERS},
    },
    install_requires=[
        "DI-treetensor>=0.5",
        "cloudpickle>=3",
        "easydict>=1.13",
        "filelock>=3.20.1",
        "gymnasium>=1.4",
        "lazy-loader>=0.4",
        "matplotlib>=3.8.4",
        "numba>=0.63",  # a beta before it sets no limit on NumPy, so uv would choose it for a NumPy that is too new
        "numpy>=2",
        "pandas>=2.2.2",
        "pillow>=10.4",
        "platformdirs>=4",
        "plotille>=5",
        "psutil>=6",
        "pydantic>=2.9",
        "pyyaml>=6",
        "rich>=14",
        "safetensors>=0.6",  # earlier ones cannot write uint32, as in NumPy's generator
        "scipy>=1.15",
        "tensorboard>=2.18",
        "torch>=2.13",
        "typer>=0.16",
        "werkzeug>=3.1",
    ],
    extras_require={
        **EXTRAS,
        "benchmark": ["stable-baselines3>=2.9", "sb3-contrib", "ale-py", "mujoco", "imageio", "opencv-python-headless"],
        "docs": ["furo>=2024.8", "myst-parser>=4", "sphinx>=8.1"],
        "dev": [
            *TESTED,
            "build>=1.2",
            "hypothesis>=6.140",
            "import-linter>=2.5",
            "mypy>=1.18",
            "onnxruntime>=1.23",
            "pytest>=8.4",
            "pytest-xdist>=3.8",
            "ruff>=0.14",
            "selenium>=4.25",
            "setuptools>=77",
            "types-PyYAML>=6.0.12",
        ],
    },
    entry_points={"console_scripts": ["treadle = treadle.cli:main"]},
)
