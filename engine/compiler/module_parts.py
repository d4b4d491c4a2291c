"""Noticing that a torch module has gained, lost or replaced a layer, a weight, a buffer or a hook.

No name in a user's code need lead to those, since torch's own code reads them.
"""

from collections.abc import Iterable, ValuesView
from itertools import chain
from operator import is_

from torch import nn
from torch.nn.modules import module as torch_modules
from torch.utils.hooks import RemovableHandle

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_registered = 0  # parts of any module


def _count(*_: object) -> None:
    global _registered
    _registered += 1


torch_modules.register_module_module_registration_hook(_count)
torch_modules.register_module_parameter_registration_hook(_count)
torch_modules.register_module_buffer_registration_hook(_count)


class ModuleParts:
    """Those that the modules have now. Looking for more takes long, so that waits until torch has registered one.

    Torch does not announce a removal. With `for_removals`, those are found too, for a little more time in each call.
    """

    def __init__(self, modules: Iterable[nn.Module], for_removals: bool) -> None:
        self._parts = [(module, _parts(_tables(module))) for module in modules]
        self._filled = [table for module, _ in self._parts if for_removals for table in _tables(module) if table]
        self._present, self._registrations = _parts(self._filled), -1

    def changed(self) -> nn.Module | None:
        registrations = _registered + RemovableHandle.next_id
        if registrations == self._registrations and (not self._filled or _still_hold(self._filled, self._present)):
            return None
        for module, parts in self._parts:
            if not _still_hold(_tables(module), parts):
                return module
        self._registrations = registrations
        return None


def _tables(module: nn.Module) -> list[ValuesView[object]]:
    """Live views."""
    own = [vars(module)[name] for name in ("_modules", "_parameters", "_buffers", *_HOOKS)]
    own += [each._backward_hooks or {} for each in module._parameters.values() if each is not None]
    return [table.values() for table in own]


def _parts(tables: list[ValuesView[object]]) -> list[object]:
    return list(chain.from_iterable(tables))


def _still_hold(tables: list[ValuesView[object]], parts: list[object]) -> bool:
    return len(now := _parts(tables)) == len(parts) and all(map(is_, now, parts))
