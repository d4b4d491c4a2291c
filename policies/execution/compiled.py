"""A traced function compiled to C++ by TorchInductor, which caches the result on disk."""

import os
import shutil
import sys
from collections.abc import Callable, Mapping
from typing import Any

from engine.data.columns import Columns, map_columns
from policies.execution.tanh import use_rational_tanh
from policies.execution.tracing import nest, pick, trace

_OPTIONS = {
    "cpp_wrapper": True,  # no Python between the kernels
    "size_asserts": False,  # the caller checks shapes, once for all columns
    "compile_threads": 1,  # a pool of compiler processes takes longer to start than this graph takes to compile
}


def missing_compiler() -> str | None:
    """The name of the C++ compiler that TorchInductor would run, if it is not installed."""
    compiler = os.environ.get("CXX") or {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
    return None if shutil.which(compiler) else compiler


def load_compiler() -> None:
    """Import TorchInductor and let it look at the machine, which takes seconds."""
    import torch._inductor.compile_fx
    import torch._inductor.cpu_vec_isa

    torch._inductor.cpu_vec_isa.pick_vec_isa()
    torch._inductor.codecache.torch_key()


def compile_function(function: Callable[[Columns], Mapping[str, Any]], example: Columns) -> Callable[[Columns], Any]:
    """The same function, for columns with the shapes and dtypes of `example`."""
    import torch._inductor

    from policies.execution.matmul import use_own_matmul

    example = map_columns(lambda column: column.detach().clone(memory_format=torch.contiguous_format), example)
    traced = trace(function, example)
    if torch.get_num_threads() == 1:
        use_own_matmul(traced.graph.graph)
    use_rational_tanh(traced.graph.graph)
    for node in traced.graph.graph.nodes:
        node.meta.clear()  # or Inductor would take the tracer's stand-ins for the inputs
    traced.graph.recompile()
    state = traced.state_as(lambda tensor: tensor)
    compiled = torch._inductor.standalone_compile(
        traced.graph,
        [*pick(example, traced.inputs), *state()],
        dynamic_shapes="from_example_inputs",
        options={"config_patches": dict(_OPTIONS)},
    )

    def run(columns: Columns) -> Columns:
        inputs = [column.contiguous() for column in pick(columns, traced.inputs)]
        return nest(traced.outputs, compiled(*inputs, *state()))

    return run
