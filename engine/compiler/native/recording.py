"""Running a function of tensors once, to note what it does. No tensor that was there before is changed."""

import sys
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from engine.compiler.compilers import PythonStateError
from engine.compiler.native.draws import FROM_PLAIN_DRAWS
from engine.compiler.native.operations import Writer, lower
from engine.compiler.native.pruning import pruned
from engine.compiler.native.rewrites import REWRITES, is_validator
from engine.compiler.native.shorthands import simpler
from engine.compiler.native.steps import C_TYPES, Buffer, Step, TorchCall, View
from engine.compiler.user_code import is_users_frame, users_line, with_line
from engine.data.columns import Columns, leaves, map_columns

Path = tuple[str, ...]
_READS_VALUES = {Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__, Tensor.__repr__, Tensor.apply_}
_READS_VALUES |= {Tensor.data_ptr, Tensor.__reduce_ex__, Tensor.map_, Tensor.map2_}
_TO_PYTHON = {Tensor.__float__, Tensor.__int__, Tensor.__index__}  # `torch.Tensor([x])` hides these from the dispatcher
_SETS_DATA = vars(Tensor.__base__)["data"].__set__
_FROM_LISTS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new}
_INDEXING = {Tensor.__getitem__, Tensor.__setitem__}
_LONGEST_INDEX = 31  # torch takes an index that is a list of up to so many as a tuple
_BECOMES_A_NUMBER = "it turns a tensor into a Python number"


class UntraceableError(ValueError):
    """What the function does depends on the values in its tensors."""


def untraceable(reason: str) -> UntraceableError:
    return UntraceableError(with_line(reason, users_line()))


@dataclass
class Recording:
    steps: list[Step]
    inputs: dict[Path, View]
    outputs: dict[Path, View]
    found: list[Tensor]  # each tensor that the function found for itself: weights, moments, coefficients


def record(function: Callable[[Columns], Mapping[str, Any]], example: Columns) -> Recording:
    recorder = _Recorder()
    columns = map_columns(_dense_copy, example)
    inputs = {path: recorder.made(column) for path, column in leaves(columns)}
    with NoPeeking() as no_peeking, recorder:
        results = {path: _dense_copy(result) for path, result in leaves(function(columns))}
    if no_peeking.refusal is not None:  # the function caught it, and so took a path that it otherwise would not
        raise no_peeking.refusal.with_traceback(None)
    outputs = {path: recorder.view(result) for path, result in results.items()}
    given, wanted = ({view.buffer for view in views.values()} for views in (inputs, outputs))
    return Recording(pruned(recorder.steps, given, wanted), inputs, outputs, recorder.found)


def _dense_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


class NoPeeking(TorchFunctionMode):
    """Refuses the ways to read a value, or to rebind one, that never reach the dispatcher."""

    refusal: Exception | None = None  # the first, from here or from the dispatcher

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self._call(function, types, args, kwargs or {})
        except (UntraceableError, PythonStateError) as error:
            self.refusal = self.refusal or error
            raise

    def _call(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function in _READS_VALUES:
            raise untraceable("it takes a tensor's values out of torch, as an array, a list or text")
        if function == _SETS_DATA:
            raise untraceable("it assigns to a tensor's `.data`; change the tensor in place, with `copy_`")
        if function in _TO_PYTHON:
            raise untraceable(_BECOMES_A_NUMBER)
        if any(isinstance(each, Sequence) and _tensors([*each]) for each in _made_tensors(function, args, kwargs)):
            raise untraceable("it makes a tensor from a list of tensors, through Python; use torch.stack")
        if function in REWRITES and "out" not in kwargs:
            result = REWRITES[function](*args, **kwargs)
            if result is not NotImplemented:
                return result
        if function is torch.autograd.grad:  # hooks and custom functions run within it
            with self:
                return torch.overrides.redispatch_function(function, types, args, kwargs)
        return function(*args, **kwargs)


def _made_tensors(function: Any, args: Any, kwargs: Any) -> Iterable[Any]:
    """The arguments that torch makes tensors of."""
    if function in _INDEXING:
        index = args[1]
        has_parts = isinstance(index, tuple) or (isinstance(index, list) and len(index) <= _LONGEST_INDEX)
        return index if has_parts else [index]
    return (*args, *kwargs.values()) if function in _FROM_LISTS else ()


class _Recorder(TorchDispatchMode):
    """The tensors are real, so each says where its values lie, and making a view needs no step."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.found: list[Tensor] = []
        self._buffers: dict[int, Buffer] = {}
        self._seen: dict[int, Tensor] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation would import it, which takes seconds

    def made(self, tensor: Tensor) -> View:
        self._seen[id(tensor)] = tensor
        return self._view(tensor, lasting=False)

    def view(self, tensor: Tensor) -> View:
        view = self._view(tensor, lasting=True)
        if view.buffer.lasting and id(tensor) not in self._seen:
            self._seen[id(tensor)] = tensor
            self.found.append(tensor)
        return view

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = _tensors((args, kwargs))
        lasting = [tensor for tensor in given if self.view(tensor).buffer.lasting]
        if operation is torch.ops.aten.lift_fresh.default:  # a literal, which the function may go on to change
            operation = torch.ops.aten.clone.default
        if operation is _TO_NUMBER and given[0].dtype is torch.bool and _is_validating():
            answer = operation(given[0])
            with self:
                torch.ops.aten._assert_async.default(given[0] if answer else ~given[0])
            return answer
        check_traceable(operation, given, kwargs)
        with self:
            draw = FROM_PLAIN_DRAWS.get(operation)
            result = draw(*args, **kwargs) if draw else simpler(operation, args, kwargs)
        if result is not NotImplemented:
            return result
        if operation.is_view or torch.Tag.inplace_view in operation.tags or operation is _UNSAFE_VIEW:
            return self._noting(operation(*args, **kwargs))
        result = self._noting(_run_harmlessly(operation, args, kwargs, lasting))
        writer = Writer(self.view)
        plain = all(tensor.dtype in C_TYPES and not tensor.is_neg() for tensor in [*given, *_tensors(result)])
        if plain and lower(writer, operation, args, kwargs, result):
            self.steps += writer.steps
        else:
            self._leave_to_torch(operation, args, kwargs, result)
        return result

    def _leave_to_torch(self, operation: Any, args: Any, kwargs: Any, result: Any) -> None:
        """It may change any argument, as batch normalisation does without saying so."""
        given = [self.view(tensor) for tensor in _tensors((args, kwargs))]
        results = [self.view(each) if isinstance(each, Tensor) else None for each in tree_leaves(result)]
        fresh = [None if view in given else view for view in results]
        arguments = tree_map_only(Tensor, self.view, (args, kwargs))
        is_needed = torch.Tag.nondeterministic_seeded in operation.tags or not operation._schema.returns
        self.steps.append(TorchCall(given, [*given, *filter(None, fresh)], operation, arguments, fresh, is_needed))

    def _noting(self, result: Any) -> Any:
        for tensor in _tensors(result):
            self.made(tensor)
        return result

    def _view(self, tensor: Tensor, lasting: bool) -> View:
        storage = tensor.untyped_storage()
        if (buffer := self._buffers.get(storage._cdata)) is None:
            buffer = self._buffers[storage._cdata] = Buffer(storage, lasting)
        place = int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride()
        return View(buffer, tensor.dtype, *place, tensor.is_conj(), tensor.is_neg())


_UNSAFE_VIEW = torch.ops.aten._unsafe_view.default
_TO_NUMBER = torch.ops.aten._local_scalar_dense.default


def _is_validating() -> bool:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return is_validator(next((each for each in frames if is_validator(each) or is_users_frame(each)), sys._getframe()))


def check_traceable(operation: Any, given: list[Tensor], kwargs: Mapping[str, Any]) -> None:
    if kwargs.get("generator") is not None:
        raise PythonStateError(with_line("it draws from a torch.Generator of its own", users_line()))
    if torch.Tag.data_dependent_output in operation.tags:
        raise untraceable(_BECOMES_A_NUMBER)
    if operation is torch.ops.aten.index.Tensor:
        if any(each.dtype in (torch.bool, torch.uint8) for each in given[1:]):
            raise untraceable("it reads `x[mask]`, whose shape depends on values; use torch.where(mask, a, b)")
    elif torch.Tag.dynamic_output_shape in operation.tags:
        raise untraceable(f"the shape of what {operation} gives depends on values")


def _run_harmlessly(operation: Any, args: Any, kwargs: Any, lasting: list[Tensor]) -> Any:
    """On copies of the lasting tensors, and with the random stream put back."""
    copies = {id(tensor): tensor.clone() for tensor in lasting}
    originals = {id(copies[id(tensor)]): tensor for tensor in lasting}
    args, kwargs = _replaced((args, kwargs), copies)
    with torch.random.fork_rng([]) if torch.Tag.nondeterministic_seeded in operation.tags else nullcontext():
        return _replaced(operation(*args, **kwargs), originals)


def _replaced(tree: Any, by_id: Mapping[int, Tensor]) -> Any:
    if by_id and type(tree) in (list, tuple):
        return type(tree)([_replaced(part, by_id) for part in tree])
    if by_id and type(tree) is dict:
        return {name: _replaced(part, by_id) for name, part in tree.items()}
    return by_id.get(id(tree), tree)


def _tensors(tree: Any) -> list[Tensor]:
    if isinstance(tree, list | tuple | dict):
        return [tensor for part in (tree.values() if isinstance(tree, dict) else tree) for tensor in _tensors(part)]
    return [tree] if isinstance(tree, Tensor) else []
