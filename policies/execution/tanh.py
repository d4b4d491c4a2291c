"""A tanh of multiplications and one division, for compiled updates. Through `exp` it takes a sixth of a small one."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, fx

# A minimax fit of tanh(x) / x as a ratio of polynomials in x * x, highest power first, up to where tanh rounds to 1.
_NUMERATOR = (1.54896385e-08, 2.20669448e-05, 0.00358164339, 0.134528588, 1.0)
_DENOMINATOR = (8.62372046e-07, 0.000342798445, 0.026202339, 0.467861885, 1.0)
_FLAT_FROM = 7.9

aten = torch.ops.aten


def rational_tanh(x: Tensor) -> Tensor:
    """Within 4e-7 of tanh, relatively, in single precision."""
    x = aten.clamp.default(x, -_FLAT_FROM, _FLAT_FROM)
    square = aten.mul.Tensor(x, x)
    ratio = aten.div.Tensor(aten.mul.Tensor(x, _polynomial(_NUMERATOR, square)), _polynomial(_DENOMINATOR, square))
    return aten.clamp.default(ratio, -1.0, 1.0)


def use_rational_tanh(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.tanh.default):
        if node.meta["val"].dtype is torch.float32:
            with graph.inserting_before(node):  # as the graph's own operations, which Inductor can cache
                result: Any = rational_tanh(cast(Tensor, fx.Proxy(node.args[0], fx.proxy.GraphAppendingTracer(graph))))
            node.replace_all_uses_with(result.node)
            graph.erase_node(node)


def _polynomial(coefficients: Sequence[float], x: Tensor) -> Tensor:
    first, second, *rest = coefficients
    total = aten.add.Tensor(aten.mul.Tensor(x, first), second)
    for coefficient in rest:
        total = aten.add.Tensor(aten.mul.Tensor(total, x), coefficient)
    return total
