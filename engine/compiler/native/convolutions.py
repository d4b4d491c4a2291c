"""Convolutions. Small ones become products of matrices, since torch's kernels take long to start.

Large ones stay with torch, in the form that it is fastest on.
"""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_MOST_MULTIPLICATIONS = 2**23  # beyond about this, the patches leave the cache
_FEWEST_FILTERS = 16  # the patches are as large for fewer


class _Windows(NamedTuple):
    """Where a kernel meets an image. Each field has a number for each of the image's sides."""

    kernel: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]

    def padded(self, x: Tensor) -> Tensor:
        widths = [width for width in reversed(self.padding) for _ in range(2)]
        return (F.pad(x, widths) if any(widths) else x).contiguous()

    def sides(self, x: Tensor) -> list[int]:
        """Those of the result."""
        return [
            (side + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1
            for side, kernel, stride, padding, dilation in zip(x.shape[2:], *self, strict=True)
        ]

    def over(self, padded: Tensor, sides: Sequence[int]) -> Tensor:
        """A view, [channels, *kernel, batch, *sides]."""
        batch, channel, *steps = padded.stride()
        within, between = ([a * b for a, b in zip(steps, by, strict=True)] for by in (self.dilation, self.stride))
        shape = [padded.shape[1], *self.kernel, len(padded), *sides]
        return padded.as_strided(shape, [channel, *within, batch, *between])

    def patches(self, x: Tensor) -> Tensor:
        """A column for each pixel of the result. The pixels of a row stay together, and so fill the vector lanes."""
        return self.over(self.padded(x), self.sides(x)).contiguous().view(x.shape[1] * math.prod(self.kernel), -1)


def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *how: Any) -> Any:
    if not _is_plain(x, weight, how):
        return NotImplemented
    if (windows := _windows(x, weight, *how[:3])) is None:
        if (folded := _folded(x, weight, *how)) is None:
            return NotImplemented
        return torch.ops.aten.convolution(*folded[:2], bias, *folded[2:])
    out = weight.flatten(1).mm(windows.patches(x)).view(len(weight), len(x), *windows.sides(x)).transpose(0, 1)
    out = out if bias is None else out + bias.view(-1, *[1] * len(windows.kernel))
    return out.contiguous(memory_format=_layout(x, weight))


def convolution_backward(grad: Tensor, x: Tensor, weight: Tensor, bias_shape: Any, *how_and_wanted: Any) -> Any:
    *how, wanted = how_and_wanted
    for_x, for_weight, for_bias = wanted
    if not _is_plain(x, weight, how):
        return NotImplemented
    if (windows := _windows(x, weight, *how[:3])) is None:
        if (folded := _folded(x, weight, *how)) is None:
            return NotImplemented
        of_x, of_weight, of_bias = torch.ops.aten.convolution_backward(
            grad, *folded[:2], bias_shape, *folded[2:], wanted
        )
        return (
            _with_channels(of_x, x.shape[1]) if for_x else None,
            _with_channels(of_weight, x.shape[1]).contiguous() if for_weight else None,
            of_bias,
        )
    rows = grad.transpose(0, 1).contiguous().flatten(1)
    return (
        _scattered(weight.flatten(1).t().mm(rows), x, windows) if for_x else None,
        windows.patches(x).mm(rows.t()).t().contiguous().view(weight.shape) if for_weight else None,
        rows.sum(1) if for_bias else None,
    )


def _scattered(patches: Tensor, x: Tensor, windows: _Windows) -> Tensor:
    """Each pixel of `x` gets the sum of its places in the patches."""
    shape = [*x.shape[:2], *(side + 2 * width for side, width in zip(x.shape[2:], windows.padding, strict=True))]
    total = x.new_zeros(shape)
    places = windows.over(total, windows.sides(x))
    for offset in product(*map(range, windows.kernel)):  # within one, no two places overlap
        index: tuple[slice | int, ...] = (slice(None), *offset)
        places[index].add_(patches.view(places.shape)[index])
    for axis, width in enumerate(windows.padding, start=2):
        total = total.narrow(axis, width, x.shape[axis])
    return total


def _is_plain(x: Tensor, weight: Tensor, how: Sequence[Any]) -> bool:
    """Any other convolution is left to torch, which also names the fault in a wrong one."""
    *_, transposed, _, groups = how
    return not transposed and groups == 1 and x.ndim == weight.ndim in (3, 4) and x.shape[1] == weight.shape[1]


def _windows(x: Tensor, weight: Tensor, stride: list[int], padding: list[int], dilation: list[int]) -> _Windows | None:
    """None unless the convolution is a small one."""
    sides = x.ndim - 2
    windows = _Windows(weight.shape[2:], *(each * (sides // len(each)) for each in (stride, padding, dilation)))
    pixels = len(x) * math.prod(max(side, 0) for side in windows.sides(x))
    work = pixels * math.prod(weight.shape[1:]) * max(len(weight), _FEWEST_FILTERS)
    return windows if x.dtype is weight.dtype is torch.float32 and 0 < work <= _MOST_MULTIPLICATIONS else None


def _folded(
    x: Tensor, weight: Tensor, stride: list[int], padding: list[int], dilation: list[int], *rest: Any
) -> tuple[Any, ...] | None:
    """The same convolution with no stride along a row: the pixels of one stride become the channels of one pixel.

    With channels last that copies no image, and torch's kernels are faster on more channels and a stride of 1.
    """
    step, is_dense = stride[-1], (padding[-1], dilation[-1]) == (0, 1)
    if x.ndim != 4 or step == 1 or not is_dense or x.shape[3] % step or weight.shape[3] % step:
        return None
    if x.is_contiguous() or not x.is_contiguous(memory_format=torch.channels_last):
        return None
    x, weight = (_with_channels(each, step * each.shape[1]) for each in (x, weight))
    return x, weight, [stride[0], 1], padding, dilation, *rest


def _with_channels(images: Tensor, channels: int) -> Tensor:
    return images.permute(0, 2, 3, 1).reshape(len(images), images.shape[2], -1, channels).permute(0, 3, 1, 2)


def _layout(x: Tensor, weight: Tensor) -> torch.memory_format:
    """That of torch's result, which later views rely on."""
    is_last = any(each.ndim == 4 and each.stride(1) < each.stride(3) for each in (x, weight))
    return torch.channels_last if is_last else torch.contiguous_format
