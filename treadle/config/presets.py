"""The configs that come with Treadle."""

from importlib.resources import files
from pathlib import Path


def presets() -> dict[str, Path]:
    folder = Path(str(files("treadle.configs")))
    return {path.stem: path for path in sorted(folder.glob("*.yaml"), key=lambda path: path.stem)}


def summary(path: Path) -> str:
    """A preset's first line is a comment that says what it is."""
    return path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
