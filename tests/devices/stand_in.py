"""A stand-in GPU: the torch device `sim`, whose tensors hold real values and which keeps CUDA's rules, or MPS's.

It is registered as any other vendor's device is, so the code under test is not patched. As on CUDA:

- NumPy cannot read its tensors, and an operation refuses tensors of two devices, but for lone host numbers, host
  indices and copies;
- it has a random generator of its own, and cannot index unsigned integers wider than a byte;
- capturing a graph does no work, and refuses any crossing. A replay repeats the operations on the very same memory,
  with Python's values frozen.

Under MPS's rules it has no float64 and no graphs.
"""

import warnings
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from math import prod
from types import ModuleType

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "sim"
MEMORY = 16 << 30  # bytes; only a single allocation is held against it
aten = torch.ops.aten
COPIES = {aten.copy_.default, aten._to_copy.default}
INDEXING = {aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default}
# The other functions that make a tensor begin with `empty`, and fill it in.
FACTORIES = [aten.empty.memory_format, aten.empty_strided.default, aten.eye.default, aten.eye.m, aten.linspace.default]
FACTORIES += [aten.arange.default, aten.arange.start, aten.arange.start_step, aten.randperm.default]


def tensors_in(tree):
    return [each for each in tree_leaves(tree) if isinstance(each, torch.Tensor)]


def needs_values(operation, args):
    """Whether the host must wait for the device's values, to know the result or its shape."""
    if operation in INDEXING:
        return any(index.dtype is torch.bool and not index.is_cpu for index in tensors_in(args[1]))
    return not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(operation.tags)


class SimTensor(torch.Tensor):
    @staticmethod
    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        self = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=torch.device(NAME, 0), **layout)
        self.values_on_host = values
        return self

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return dispatch(operation, *args, **(kwargs or {}))

    def __repr__(self):
        return f"SimTensor({self.values_on_host})"

    def __deepcopy__(self, memo):
        copy = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
        vars(copy).update({name: value for name, value in vars(self).items() if name != "values_on_host"})
        return copy

    def data_ptr(self):
        return self.values_on_host.data_ptr()

    def untyped_storage(self):
        return self.values_on_host.untyped_storage()

    def tolist(self):
        return self.detach().cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"can't convert {NAME}:0 device type tensor to numpy. Use Tensor.cpu() first.")
        return self.detach().cpu().numpy()


def dispatch(operation, *args, **kwargs):
    given = tensors_in((args, kwargs))
    host = [each for each in given if not isinstance(each, SimTensor)]
    stays = kwargs.get("device") is None or kwargs["device"].type == NAME
    _check(operation, args, given, host, stays)
    if operation is FACTORIES[0] and prod(args[0]) * (kwargs.get("dtype") or torch.float).itemsize > gpu.room:
        raise torch.OutOfMemoryError("CUDA out of memory.")
    kwargs = {**kwargs, "device": torch.device("cpu")} if "device" in kwargs else kwargs
    inner_args, inner_kwargs = tree_map_only(SimTensor, lambda each: each.values_on_host, (args, kwargs))
    if gpu.capturing is not None:
        gpu.capturing.keep_values(each.values_on_host for each in given if isinstance(each, SimTensor))
    result = _run(operation, inner_args, inner_kwargs)
    if stays and not gpu.has_float64 and any(each.dtype is torch.float64 for each in tensors_in(result)):
        raise TypeError("Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64.")
    if torch.Tag.inplace_view in operation.tags:
        return _reshaped(args[0])
    if gpu.capturing is not None and not operation.is_view:
        gpu.capturing.note(operation, inner_args, inner_kwargs, result, host)
    if operation._schema.is_mutable and operation._schema.returns and operation._schema.returns[0].alias_info:
        return _reshaped(kwargs.get("out", args[0]))
    return tree_map_only(torch.Tensor, SimTensor, result) if stays else result


def _check(operation, args, given, host, stays):
    if operation in INDEXING:
        mixed = not isinstance(args[0], SimTensor) or any(each.ndim and each.is_cpu for each in tensors_in(args[2:]))
        if args[0].dtype in (torch.uint16, torch.uint32, torch.uint64):
            raise NotImplementedError(f"\"index_cuda\" not implemented for '{args[0].dtype}'")
    else:
        writes_host = operation._schema.is_mutable and isinstance(args[0], torch.Tensor) and args[0].is_cpu
        mixed = operation not in COPIES and (writes_host or any(each.ndim for each in host))
    if mixed:
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {NAME}:0 and cpu! ({operation})")
    crosses = not stays or (host and operation in COPIES) or any(each.ndim for each in host)
    if gpu.sync_debug_mode and needs_values(operation, args):
        warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
    if gpu.capturing is not None and (crosses or needs_values(operation, args)):
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({operation})")


def _run(operation, args, kwargs):
    draws = torch.Tag.nondeterministic_seeded in operation.tags
    with torch._C._AutoDispatchBelowADInplaceOrView(), gpu.own_generator() if draws else nullcontext():
        return operation(*args, **kwargs)


def _reshaped(tensor):
    """Give the wrapper the shape that its values now have."""
    values = getattr(tensor, "values_on_host", tensor)
    if (tensor.shape, tensor.stride()) != (values.shape, values.stride()):
        with torch._C._DisableTorchDispatch():
            tensor.data = SimTensor(values)
    return tensor


def _copy_from(source, destination, non_blocking=False):
    """`torch.tensor` reaches the device this way."""
    return dispatch(aten.copy_.default, destination, source)


class Graph:
    def __init__(self):
        self._steps, self._before = [], {}

    def keep_values(self, tensors):
        for storage in (tensor.untyped_storage() for tensor in tensors):
            if storage.data_ptr() not in self._before:
                self._before[storage.data_ptr()] = storage, storage.clone()

    def note(self, operation, args, kwargs, result, host):
        def kept(tensor):
            return tensor.clone() if any(tensor is each for each in host) else tensor.detach()

        self._steps.append((operation, *tree_map_only(torch.Tensor, kept, (args, kwargs, result))))

    def undo(self):
        for storage, before in self._before.values():
            storage.copy_(before)
        self._before = {}

    @torch.no_grad()
    def replay(self):
        gpu.replays += 1
        with torch._C._DisableTorchDispatch():
            for operation, args, kwargs, result in self._steps:
                fresh = _run(operation, args, kwargs)
                for place, values in zip(tensors_in(result), tensors_in(fresh), strict=True):
                    if place.data_ptr() != values.data_ptr():
                        place.copy_(values)


class Stream:
    """Work is done as it is queued, so nothing has to wait."""

    def __init__(self, device=None):
        pass

    def wait_stream(self, stream):
        pass

    def wait_event(self, event):
        pass

    def record_event(self):
        return object()


class Gpu(ModuleType):
    """`torch.sim`, with as much of `torch.cuda` as Treadle calls."""

    Stream = current_stream = Stream
    sync_debug_mode = 0
    stream = device = nullcontext

    def __init__(self):
        super().__init__(f"torch.{NAME}")
        self.present, self.has_float64, self.capturing, self.replays = False, True, None, 0
        self._generator, self.room = torch.Generator(), MEMORY

    def is_available(self):
        return self.present

    is_initialized = is_available

    def _is_in_bad_fork(self):
        return False

    def device_count(self):
        return int(self.present)

    def current_device(self):
        return 0

    def set_device(self, device):
        pass

    def synchronize(self, device=None):
        pass

    def mem_get_info(self):
        return self.room, MEMORY

    def set_per_process_memory_fraction(self, fraction):
        self.room = int(fraction * MEMORY)

    def get_sync_debug_mode(self):
        return self.sync_debug_mode

    def set_sync_debug_mode(self, mode):
        self.sync_debug_mode = mode

    def manual_seed(self, seed):
        self._generator.manual_seed(seed + 1)  # so that its draws are not the host's

    manual_seed_all = manual_seed

    def get_rng_state(self, device=None):
        return self._generator.get_state()

    def set_rng_state(self, state, device=None):
        self._generator.set_state(state)

    @contextmanager
    def own_generator(self):
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(self._generator.get_state())
            yield
            self._generator.set_state(torch.get_rng_state())

    @contextmanager
    def graph(self, graph, stream=None, capture_error_mode="global"):
        self.capturing, draws = graph, self.get_rng_state()
        try:
            yield
        finally:
            self.capturing = None
            self.set_rng_state(draws)
            with torch._C._DisableTorchDispatch():
                graph.undo()


gpu = Gpu()


@cache
def _registered():
    """Torch keeps a device for as long as the process lasts, and its kernels for as long as their library does."""
    _setup_privateuseone_for_python_backend(NAME, gpu)
    library = torch.library.Library("aten", "IMPL")
    for factory in FACTORIES:
        library.impl(factory, partial(dispatch, factory), "PrivateUse1")
    library.impl(aten._copy_from.default, _copy_from, "PrivateUse1")
    return library


@contextmanager
def plugged_in(rules="cuda"):
    """Inside, `run.device=sim` works, under the rules of `cuda` or `mps`."""
    _registered()
    gpu.present, gpu.has_float64, gpu.replays = True, rules == "cuda", 0
    if rules == "cuda":
        gpu.CUDAGraph = Graph
    swapped = torch.__future__.get_swap_module_params_on_conversion()
    torch.__future__.set_swap_module_params_on_conversion(True)  # so that `to` keeps each parameter's identity
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield NAME
    finally:
        torch.__future__.set_swap_module_params_on_conversion(swapped)
        gpu.present = False
        vars(gpu).pop("CUDAGraph", None)


def rebind(tensor, values):
    """`tensor.data = values`, on any device. On the stand-in, that alone would leave the old values in place."""
    tensor.data = values
    if isinstance(tensor, SimTensor):
        tensor.values_on_host = values.values_on_host
