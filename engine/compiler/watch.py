"""Noting the operations that one call gives a device. A graph can stand for a function only if they never change."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode

from engine.compiler.compilers import PythonStateError
from engine.compiler.native.recording import UntraceableError, check_traceable
from engine.compiler.user_code import users_line, with_line

_COPIES = ("_to_copy", "copy_")


class Watch(TorchDispatchMode):
    """`trace` lists each operation with its arguments. `obstacle` says why a graph could not repeat them, if so.

    A trace that is not the `expected` one is an obstacle too: a Python value has changed, or a tensor was rebound.
    """

    def __init__(self, expected: Sequence[Hashable] | None = None) -> None:
        super().__init__()
        self.trace: list[Hashable] = []
        self.obstacle: str | None = None
        self.is_built_in = True  # no operation came from a user's code
        self.bytes_made = 0
        self.found: dict[int, UntypedStorage] = {}  # the memory that was there before the call, by its address
        self.tensors: dict[int, Tensor] = {}  # those in that memory, by their id
        self._expected = expected
        self._makers: dict[int, int] = {}  # which step made the memory at each address

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation would import it, which takes seconds

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        if self._expected is not None and len(self.trace) < len(self._expected):
            self._note("it does less in one call than in another")

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = list(tensors_in((args, kwargs)))
        self.is_built_in = self.is_built_in and users_line() is None
        try:
            check_traceable(operation, given, kwargs)
        except (UntraceableError, PythonStateError) as error:
            self.obstacle = self.obstacle or str(error)
        # Attention keeps its seed in lone numbers, which are on the host except during a capture.
        compared = [each for each in args if getattr(each, "ndim", 1)] if "attention" in operation.__name__ else args
        self._add((operation, self._described(compared), self._described(tuple(kwargs.items()))))
        result = self._run(operation, args, kwargs, given)
        made, known = list(tensors_in(result)), set(map(address_of, given))
        self._check_stays_on_device(operation, given, made)
        for tensor in made:
            if (address := address_of(tensor)) not in known:
                self._makers[address] = len(self.trace)
                self.bytes_made += tensor.nbytes
        return result

    def _run(self, operation: Any, args: Any, kwargs: Any, given: list[Tensor]) -> Any:
        return operation(*args, **kwargs)

    def _add(self, step: tuple[Any, ...]) -> None:
        index, expected = len(self.trace), self._expected
        if expected is not None and (index >= len(expected) or expected[index] != step):
            self._note(f"{step[0]} differs between calls: a Python value has changed, or a tensor was rebound")
        self.trace.append(step)

    def _described(self, argument: Any) -> Hashable:
        if isinstance(argument, list | tuple):
            return tuple(map(self._described, argument))
        if isinstance(argument, UntypedStorage):  # as cuDNN's recurrent layers pass; its text holds every byte
            return self._makers.get(argument.data_ptr(), argument.data_ptr())
        if not isinstance(argument, Tensor):
            return repr(argument)
        if argument.is_cpu:  # torch hands a kernel a lone number as a constant
            return None if argument.ndim else repr(argument.item())
        address = address_of(argument)
        if address and address not in self._makers:
            self.found[address] = argument.untyped_storage()
            if argument._base is None:  # a view would hold on to its weight, which torch then refuses to swap
                self.tensors[id(argument)] = argument
        place = argument.shape, argument.stride(), argument.storage_offset(), argument.dtype
        return address and self._makers.get(address, address), place

    def _check_stays_on_device(self, operation: Any, given: list[Tensor], made: list[Tensor]) -> None:
        name, tensors = operation.overloadpacket.__name__, given + made
        if name == "lift_fresh" and not made[0].is_cpu:
            self._note("it makes a tensor on the device from Python values")
        elif name in _COPIES and len({each.device for each in tensors}) > 1:
            self._note("it copies between the host and the device")
        elif any(each.is_cpu and each.ndim and each.numel() for each in tensors):
            self._note(f"{operation} works on a tensor of the host's")

    def _note(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or with_line(obstacle, users_line())


def address_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def tensors_in(tree: Any) -> Iterator[Tensor]:
    if isinstance(tree, Tensor):
        yield tree
    elif isinstance(tree, list | tuple | dict):
        for part in tree.values() if isinstance(tree, dict) else tree:
            yield from tensors_in(part)
