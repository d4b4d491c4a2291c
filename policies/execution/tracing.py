"""Recording a function of tensors as one graph of torch operations."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from engine.data.columns import Columns, leaves
from engine.errors import TreadleError

Path = tuple[str, ...]

_tracer = threading.Lock()  # tracing patches torch for the whole process


@dataclass
class Trace:
    """`graph` takes the columns at `inputs`, then the `state`, and returns the values at `outputs`."""

    graph: fx.GraphModule
    inputs: list[Path]
    state: list[Tensor]  # each tensor that the function found for itself: weights, moments, coefficients
    outputs: list[Path]

    def state_as(self, view: Callable[[Tensor], Any]) -> Callable[[], list[Any]]:
        """A function that gives a view of each state tensor, made again whenever a `.data` has been rebound."""
        addresses: list[int] = []
        views: list[Any] = []
        strides = [tensor.stride() for tensor in self.state]

        def current() -> list[Any]:
            now = [tensor.data_ptr() for tensor in self.state]
            if now != addresses:
                if strides != [tensor.stride() for tensor in self.state]:
                    raise TreadleError("A weight changed shape or layout after it was traced. Set run.compile=false.")
                addresses[:], views[:] = now, [view(tensor.detach()) for tensor in self.state]
            return views

        return current


def trace(function: Callable[[Columns], Mapping[str, Any]], example: Columns) -> Trace:
    """Run `function` on stand-ins shaped like `example`. No real tensor changes, and reading a value is an error."""
    from torch.fx.experimental.proxy_tensor import make_fx  # slow to import

    paths, tensors = zip(*leaves(example), strict=True)
    outputs: list[Path] = []

    def flat(*columns: Tensor) -> list[Tensor]:
        results = dict(leaves(function(nest(paths, columns))))
        outputs[:] = results
        return list(results.values())

    with _tracer, _Undo():
        graph = make_fx(flat, tracing_mode="fake", _allow_non_fake_inputs=True)(*tensors)
    if any(node.target is torch.ops.aten._local_scalar_dense.default for node in graph.graph.nodes):
        raise ValueError("it turns a tensor into a Python number")
    graph.graph.eliminate_dead_code()
    placeholders = graph.graph.find_nodes(op="placeholder")
    inputs = [path for path, node in zip(paths, placeholders, strict=True) if node.users]
    for node in placeholders:
        if not node.users:
            graph.graph.erase_node(node)
    state = _lift_state(graph)
    graph.graph.set_codegen(fx.graph.CodeGen())
    return Trace(fx.GraphModule(torch.nn.Module(), graph.graph), inputs, state, outputs)


def load_tracer() -> None:
    """Make the imports that the first trace would, which take seconds."""
    trace(lambda columns: {"doubled": columns["value"] * 2}, Columns(value=torch.zeros(1)))


class _Undo(TorchDispatchMode):
    """Puts back the real tensors that tracing changes: it does carry out in-place arithmetic with a Python number."""

    def __init__(self) -> None:
        super().__init__()
        self._before: dict[int, tuple[Tensor, Tensor]] = {}

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation._schema.is_mutable and type(args[0]) in (Tensor, torch.nn.Parameter):
            with _disable_current_modes():
                self._before.setdefault(id(args[0]), (args[0], args[0].detach().clone()))
        return operation(*args, **(kwargs or {}))

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        for tensor, value in self._before.values():
            tensor.detach().copy_(value)


def nest(paths: Sequence[Path], values: Sequence[Any]) -> Columns:
    tree = Columns()
    for path, value in zip(paths, values, strict=True):
        branch = tree
        for key in path[:-1]:
            branch = branch.setdefault(key, Columns())
        branch[path[-1]] = value
    return tree


def pick(tree: Any, paths: Sequence[Path]) -> list[Any]:
    values = []
    for path in paths:
        value = tree
        for key in path:
            value = value[key]
        values.append(value)
    return values


def _lift_state(module: fx.GraphModule) -> list[Tensor]:
    """Turn the tensors that the graph holds into arguments, or a compiler would take them for constants."""
    graph = module.graph
    arguments: dict[int, fx.Node] = {}
    state: list[Tensor] = []
    for node in [node for node in graph.nodes if node.op == "get_attr"]:
        tensor = getattr(module, node.target)
        if id(tensor) not in arguments:
            with graph.inserting_before(next(first for first in graph.nodes if first.op != "placeholder")):
                arguments[id(tensor)] = graph.placeholder(f"state_{len(state)}")
            arguments[id(tensor)].meta["val"] = tensor
            state.append(tensor)
        node.replace_all_uses_with(arguments[id(tensor)])
        graph.erase_node(node)
    return state
