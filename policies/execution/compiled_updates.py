"""Which batches are worth compiling an update for. Compiled code is fixed to one set of shapes."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from engine.compiler.compilers import cuda_graph, native_program
from engine.data.columns import Columns, form_of, row_count
from policies.execution.compile_plan import CompilePlan

_MOST_FORMS = 8
_STEADY_UPDATES = 100


class CompiledUpdates:
    """Compiles `update(phases, batch)` for the configured batch size, and for any other size that proves steady."""

    def __init__(
        self,
        update: Callable[..., Any],
        stat_names: Callable[..., list[str]],
        compile_plan: CompilePlan,
        batch_size: int | None,
    ) -> None:
        self._update, self._stat_names, self._compile_plan = update, stat_names, compile_plan
        self._batch_size = batch_size
        self._sizes: set[int] = set()  # that have been compiled
        self._forms: dict[tuple[Any, ...], Callable[[Columns], Any]] = {}
        self._last_size, self._streak = 0, 0

    def find(self, phases: tuple[str, ...], batch: Columns) -> Callable[[Columns], Any] | None:
        """The compiled update for such a batch, or None if it should run eagerly."""
        form = (phases, form_of(batch))
        if (found := self._forms.get(form)) is not None:
            self._streak = 0
            return found
        size = row_count(batch)
        changed = bool(self._forms) or self._last_size not in (0, size)
        self._last_size, self._streak = size, self._streak + 1 if size == self._last_size else 1
        if self._streak >= _STEADY_UPDATES or (self._compile_plan.required and not self._sizes):
            self._sizes.add(size)
        if (size in self._sizes or size == self._batch_size) and len(self._forms) < _MOST_FORMS:
            self._sizes.add(size)
            self._streak = 0
            update, compile_plan = partial(self._update, phases), self._compile_plan
            with compile_plan.compiling():
                if compile_plan.uses_graphs:
                    self._forms[form] = cuda_graph(update, batch, compile_plan.device, compile_plan.compiling)
                else:
                    self._forms[form] = native_program(
                        update, batch, compile_plan.compiling, partial(self._stat_names, phases)
                    )
        elif changed:
            self._compile_plan.say("gets batches of varying size, and runs the odd ones eagerly")
        return self._forms.get(form)

    def state_dict(self) -> dict[str, Any]:
        """Compiled and eager updates round differently, so a resumed run must choose between them as this would."""
        state = {"sizes": sorted(self._sizes), "last_size": self._last_size, "streak": self._streak}
        return {**state, "mismatches": dict(self._compile_plan.mismatches)} if self._compile_plan.mismatches else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._sizes = set(state["sizes"])
        self._last_size, self._streak = state["last_size"], state["streak"]
        self._compile_plan.recall(state.get("mismatches", {}))
