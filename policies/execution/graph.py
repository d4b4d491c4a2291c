"""Running a function of tensors as a CUDA graph, which launches all of its kernels in one call."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from engine.data.columns import Columns, map_columns
from policies.execution.native.recording import NoPeeking, UntraceableError, check_traceable

_WARM_UP_CALLS = 3  # in which CUDA's libraries set themselves up, as they cannot while a graph is captured


class Graph:
    """`function` for columns like `example`. Its first calls run eagerly, so every call does its work just once.

    Capturing happens within `guard()`. If that swallows an error, the function goes on running eagerly.
    """

    def __init__(
        self, function: Callable[[Columns], Any], example: Columns, guard: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._function, self._guard = function, guard
        self._inputs = map_columns(lambda column: column.detach().clone(), example)
        self._calls = 0
        self._replay: Callable[[], Any] | None = None
        self._watch, self._addresses = Watch(), list[int]()

    def __call__(self, columns: Columns) -> Any:
        map_columns(Tensor.copy_, self._inputs, columns)
        if self._replay is not None and self._watch.addresses() != self._addresses:  # a `.data` has been rebound
            self._replay, self._calls = None, 0
        self._calls += 1
        if self._calls <= _WARM_UP_CALLS:
            with self._watch:
                return warm_up(self._run)
        if self._calls == _WARM_UP_CALLS + 1:
            with self._guard():
                if self._watch.obstacle:
                    raise UntraceableError(self._watch.obstacle)
                with NoPeeking():
                    self._replay, self._addresses = capture(self._run), self._watch.addresses()
        return self._run() if self._replay is None else map_columns(Tensor.clone, self._replay())

    def _run(self) -> Any:
        return self._function(map_columns(Tensor.detach, self._inputs))


class Watch(TorchDispatchMode):
    """Notes the weights that are used, and anything that a graph could not repeat."""

    def __init__(self) -> None:
        super().__init__()
        self.obstacle: str | None = None
        self._weights: dict[int, Tensor] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation would import it, which takes seconds

    def addresses(self) -> list[int]:
        return [weight.data_ptr() for weight in self._weights.values()]

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        self._weights.update({id(each): each for each in given if isinstance(each, nn.Parameter)})
        try:
            check_traceable(operation, given)
        except UntraceableError as error:
            self.obstacle = str(error)
        result = operation(*args, **(kwargs or {}))
        # Torch hands a kernel a lone number as a constant, but anything else that crosses is a copy.
        copies = operation in (torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default)
        made = [each for each in tree_leaves(result) if isinstance(each, Tensor)]
        if len({each.device for each in given + made if copies or each.ndim or not each.is_cpu}) > 1:
            self.obstacle = f"{operation} copies between the host and the device"
        if operation is torch.ops.aten.lift_fresh.default and not result.is_cpu:
            self.obstacle = "it makes a tensor on the device from Python values"
        return result


def warm_up(run: Callable[[], Any]) -> Any:
    gpu = torch.get_device_module()
    main, side = gpu.current_stream(), gpu.Stream()
    side.wait_stream(main)
    with gpu.stream(side):
        outputs = run()
    main.wait_stream(side)
    return outputs


def capture(run: Callable[[], Any]) -> Callable[[], Any]:
    """Records `run` without doing its work. The result does that work, and always returns the same tensors."""
    gpu = torch.get_device_module()
    graph = gpu.CUDAGraph()
    with gpu.graph(graph, capture_error_mode="thread_local"):
        outputs = run()

    def replay() -> Any:
        graph.replay()
        return outputs

    return replay
