"""Which batches are worth compiling an update for. Compiled code is fixed to one set of shapes."""

from collections.abc import Callable
from functools import partial
from typing import Any

from engine.data.columns import Columns, leaves, row_count
from policies.execution.compiled import compile_function
from policies.execution.tuning import Tuning

_MOST_FORMS = 8
_STEADY_UPDATES = 100


class CompiledUpdates:
    """Compiles `update(phases, batch)` for the configured batch size, and for any other size that proves steady."""

    def __init__(self, update: Callable[..., Any], tuning: Tuning, batch_size: int | None) -> None:
        self._update, self._tuning = update, tuning
        self._sizes = {batch_size}
        self._forms: dict[tuple[Any, ...], Callable[[Columns], Any]] = {}
        self._last_size, self._streak = 0, 0

    def find(self, phases: tuple[str, ...], batch: Columns) -> Callable[[Columns], Any] | None:
        """The compiled update for such a batch, or None if it should run eagerly."""
        form = (phases, frozenset([(path, column.shape, column.dtype) for path, column in leaves(batch)]))
        if form in self._forms:
            self._streak = 0
            return self._forms[form]
        size = row_count(batch)
        changed = bool(self._forms) or self._last_size not in (0, size)
        self._last_size, self._streak = size, self._streak + 1 if size == self._last_size else 1
        if self._streak >= _STEADY_UPDATES or (self._tuning.required and not self._forms):
            self._sizes.add(size)
        if size in self._sizes and len(self._forms) < _MOST_FORMS:
            self._tuning.announce_compiling()
            with self._tuning.compiling():
                self._forms[form] = compile_function(partial(self._update, phases), batch)
        elif changed:
            self._tuning.say("gets batches of varying size, and runs the odd ones eagerly")
        return self._forms.get(form)
