"""A tensor method on each of a list of tensors. On a GPU, torch does that in one kernel."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

PREFIX = "_foreach_"


def foreach(name: str, tensors: Sequence[Tensor], *args: Any, **kwargs: Any) -> Any:
    """A list among `args` has an entry for each tensor. Torch's names for these are private, and may go."""
    together = getattr(torch, PREFIX + name, None)
    return together(tensors, *args, **kwargs) if together else one_by_one(name, tensors, *args, **kwargs)


def one_by_one(name: str, tensors: Sequence[Tensor], *args: Any, **kwargs: Any) -> list[Tensor] | None:
    rows = [[arg[index] if isinstance(arg, list) else arg for arg in args] for index in range(len(tensors))]
    if name.startswith("addc") and len(args) == 3:
        results = [getattr(each, name)(*row[:2], value=row[2]) for each, row in zip(tensors, rows, strict=True)]
    else:
        function = torch.linalg.vector_norm if name == "norm" else getattr(Tensor, name)
        results = [function(each, *row, **kwargs) for each, row in zip(tensors, rows, strict=True)]
    return None if name.endswith("_") else results
