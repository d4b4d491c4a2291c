"""[B] and [B, 1] broadcast silently to [B, B] and train badly, so every loss refuses the mix."""

from torch import Tensor

from engine.errors import TreadleError


def check_rows(**columns: Tensor) -> None:
    shapes = {name: list(column.shape) for name, column in columns.items()}
    first = next(iter(shapes.values()))
    if len(first) != 1 or any(shape != first for shape in shapes.values()):
        raise TreadleError(f"Each of these should be [batch], one value per row; got {shapes}.")
