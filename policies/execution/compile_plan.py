"""Deciding which functions of a learner are compiled, and going back to eager torch where that fails."""

import logging
import traceback
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from engine.compiler.compilers import MismatchError, PythonStateError, load_native
from engine.compiler.native.building import missing_compiler
from engine.compiler.python_state import has_changed
from engine.compiler.user_code import users_line, with_line
from engine.data.jit import load_numba
from engine.devices import choose_device, has_graphs
from engine.errors import ConfigError, TreadleError
from engine.notices import Notices
from policies.core.runtime import Runtime

# Shorter runs would not win back the seconds that the first compilation takes.
WORTHWHILE_UPDATES = 2_000
WORTHWHILE_ACTING_CALLS = 20_000
_WORTHWHILE_REPLAYS = 100  # a graph takes only a few eager calls to make
_SMALL_UPDATE = 1_000_000  # rows times weights, below which torch's cost for each call outweighs the arithmetic
_MOST_WEIGHTS = 16_000  # beyond these the time goes to wide products, which torch does nearly as well
UPDATE, ACTING, ROLLOUT = "update", "acting", "rollout"


def work_of(updates: float, rows: int, network: nn.Module) -> float:
    """How many small updates would gain as much from compiling as these do."""
    weights = min(sum(weight.numel() for weight in network.parameters()), _MOST_WEIGHTS)
    return updates * max(1, rows * weights / _SMALL_UPDATE)


@dataclass
class Sizes:
    """The row counts that one function has been given."""

    compiled: set[int] = field(default_factory=set)
    forms: set[int] = field(default_factory=set)  # checksums of those that were compiled, since a size may have many
    last: int = 0  # of the latest eager call
    streak: int = 0  # how many calls in a row have had it

    def state_dict(self) -> dict[str, Any]:
        forms = {"forms": sorted(self.forms)} if self.forms else {}
        return {"sizes": sorted(self.compiled), "last_size": self.last, "streak": self.streak, **forms}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.compiled, self.last, self.streak = set(state["sizes"]), state["last_size"], state["streak"]
        self.forms = set(state.get("forms", ()))


class CompilePlan:
    """`compiles` and `compiles_acting` say whether the update is compiled and whether acting is.

    Args:
        work: That of the run's updates, as `work_of` gives it.
        on_trial: The functions hold code that nobody has said can be compiled, so a failure never stops the run.
        acting_refused: Acting, and whatever else runs the network, holds code that must stay eager.
    """

    def __init__(
        self,
        name: str,
        runtime: Runtime,
        device: torch.device,
        *,
        work: float,
        acting_calls: float = 0,
        on_trial: bool = False,
        acting_refused: bool = False,
    ) -> None:
        mode = runtime.compile
        self.asked, self.on_trial = mode is True, on_trial
        self.required = self.asked and not on_trial  # a failure stops the run
        self.mismatches: dict[str, str] = {}  # by a function's name, why it went back to eager torch
        self.sizes: defaultdict[str, Sizes] = defaultdict(Sizes)
        self.name, self.device, self.uses_graphs = name, device, has_graphs(device)
        self._numbers: dict[str, set[tuple[str, str]]] = {}  # by a function's name, the Python numbers compiled into it
        self._loaded_numbers: dict[str, set[tuple[str, str]]] = {}
        self._notices = Notices()
        self._why_eager: str | None = None
        self._worthwhile = self.asked or work >= (_WORTHWHILE_REPLAYS if self.uses_graphs else WORTHWHILE_UPDATES)
        acts_often = acting_calls >= (_WORTHWHILE_REPLAYS if self.uses_graphs else WORTHWHILE_ACTING_CALLS)
        can_compile = self.uses_graphs or (device.type == "cpu" and not missing_compiler())
        allowed = bool(mode) and can_compile and not acting_refused
        self.compiles_acting = allowed and (self._worthwhile or acts_often)
        self._compiles_others = allowed and self._worthwhile
        self.compiles = bool(mode) and runtime.learns

    def settle(self) -> None:
        """Once the owner has given its own reasons to `stay_eager`, weigh those that hold for any update."""
        if not self.compiles:
            return
        if self.device.type != "cpu" and not self.uses_graphs:
            self.stay_eager("updates are compiled only on a CPU or with CUDA")
        elif self.device.type == "cpu" and (reason := missing_compiler()):
            self.give_up(reason)
        elif not self._worthwhile:
            self.stay_eager("the run is too short to repay compiling; run.compile=true compiles it anyway")

    def allows(self, name: str) -> bool:
        """Whether the function of this name is compiled."""
        if name == UPDATE:
            return self.compiles
        may = self.compiles_acting if name in (ACTING, ROLLOUT) else self._compiles_others
        return may and name not in self.mismatches

    def stay_eager(self, reason: str) -> None:
        if self.compiles:
            self.compiles, self._why_eager = False, reason

    def give_up(self, reason: str) -> None:
        """Compiling should have worked, and did not."""
        self._stop_if_required(reason)
        self.compiles = False
        self.warn(f"runs eagerly: {reason}")

    def note_numbers(self, name: str, numbers: set[tuple[str, str]]) -> None:
        """Call it within `compiling`. Had the run not stopped, a number that has changed would have made it eager."""
        loaded = self._loaded_numbers.get(name, set())
        if changed := {label for label, _ in numbers - loaded} & {label for label, _ in loaded}:
            raise PythonStateError(has_changed(min(changed)))
        self._numbers[name] = self._numbers.get(name, set()) | numbers

    def forget_numbers(self, name: str) -> None:
        """The function may be compiled again with other ones."""
        self._numbers.pop(name, None)
        self._loaded_numbers.pop(name, None)

    def state_dict(self) -> dict[str, Any]:
        """Compiled and eager code round differently, so a resumed run must choose between them as this would."""
        others = {name: each.state_dict() for name, each in self.sizes.items() if name != UPDATE and each.last}
        numbers = {name: sorted(map(list, each)) for name, each in self._numbers.items() if each}
        extras = {"mismatches": dict(self.mismatches), "others": others, "numbers": numbers}
        return self.sizes[UPDATE].state_dict() | {key: value for key, value in extras.items() if value}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        saved = {UPDATE: state, **state.get("others", {})}
        for name in {*saved, *self.sizes}:
            self.sizes[name].load_state_dict(saved.get(name, Sizes().state_dict()))
        self.mismatches = dict(state.get("mismatches", {}))
        self._loaded_numbers = {name: set(map(tuple, each)) for name, each in state.get("numbers", {}).items()}
        self._numbers = dict(self._loaded_numbers)
        self.compiles_acting &= "acting" not in self.mismatches
        if "update" in self.mismatches:
            self.stay_eager(f"before it was saved, {self.mismatches['update']}")

    def _stop_if_required(self, reason: str) -> None:
        if self.required:
            raise ConfigError(f"Cannot compile {self.name}: {reason}. With run.compile=auto it runs eagerly.")

    def warn(self, message: str) -> None:
        self._notices.warn(f"{self.name} {message}.")

    def say(self, message: str) -> None:
        """Something is eager by design. That is a warning only if compiling was asked for."""
        self._notices.say(f"{self.name} {message}.", logging.WARNING if self.asked else logging.INFO)

    def prepare(self) -> None:
        if self._why_eager is not None:
            self.say(f"runs eagerly: {self._why_eager}")
        if (self.compiles or self.compiles_acting) and not self.uses_graphs:
            load_native()
        load_numba()

    @contextmanager
    def compiling(self, name: str = UPDATE) -> Iterator[None]:
        """Run the function of this name eagerly from now on, if the work inside fails."""
        try:
            yield
        except PythonStateError as error:
            self._go_eager(name, str(error))
        except MismatchError as error:
            self._stop_if_required(reason := f"its compiled {name} is not the eager one: {error}")
            self._go_eager(name, reason)
        except Exception as error:
            if name != ACTING and isinstance(error, TreadleError):
                raise
            reason = f"compiling failed with {type(error).__name__}: {in_one_line(error)}"
            if name == UPDATE:
                self._stop_if_required(reason)
            self._go_eager(name, _with_users_line(reason, error))

    def _go_eager(self, name: str, reason: str) -> None:
        self.mismatches[name] = reason
        self.compiles &= name != UPDATE
        self.compiles_acting &= name != ACTING
        does = {UPDATE: "runs eagerly", ACTING: "acts through torch"}.get(name, f"runs its {name} eagerly")
        self.warn(f"{does}: {reason}")


def plan_beside_policy(name: str, runtime: Runtime, device: torch.device, work: float) -> CompilePlan:
    """For another learner of the run. It never stops the run, and leaves it to the policy to miss a compiler."""
    if device.type != choose_device(runtime.device).type:  # a run on a device uses no C++
        runtime = replace(runtime, compile=False)
    plan = CompilePlan(name, runtime, device, work=work, on_trial=True)
    plan.compiles &= plan.compiles_acting
    return plan


def _with_users_line(reason: str, error: Exception) -> str:
    line = users_line(reversed([frame for frame, _ in traceback.walk_tb(error.__traceback__)]))
    return reason if line and line in reason else with_line(reason, line)


def in_one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300].rstrip(".")
