"""Deciding where a policy runs, and which of its parts are compiled."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from engine.compiler.compilers import MismatchError, PythonStateError
from engine.compiler.native.building import missing_compiler
from engine.data.jit import load_numba
from engine.devices import has_graphs
from engine.errors import ConfigError, TreadleError
from engine.notices import Notices
from policies.core.hooks import TRACED_IN_ACTING, TRACED_IN_UPDATE

if TYPE_CHECKING:
    from policies.core.built import BuiltPolicy

# Shorter runs would not win back the seconds that the first compilation takes.
WORTHWHILE_UPDATES = 2_000
WORTHWHILE_ACTING_CALLS = 20_000
_WORTHWHILE_REPLAYS = 100  # a graph takes only a few eager calls to make
_NETWORKS = frozenset({"model", "encoder"})  # user's code that is no hook
UPDATE, ACTING = "update", "acting"


@dataclass
class Sizes:
    """The row counts that one function has been given."""

    compiled: set[int] = field(default_factory=set)
    last: int = 0  # of the latest eager call
    streak: int = 0  # how many calls in a row have had it

    def state_dict(self) -> dict[str, Any]:
        return {"sizes": sorted(self.compiled), "last_size": self.last, "streak": self.streak}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.compiled, self.last, self.streak = set(state["sizes"]), state["last_size"], state["streak"]


class CompilePlan:
    """`compiles` and `compiles_acting` say whether the update is compiled and whether acting is."""

    def __init__(self, policy: BuiltPolicy, users_code: Collection[str]) -> None:
        runtime = policy.runtime
        mode, steps = runtime.compile, runtime.env_steps
        self.required = mode is True
        self.mismatches: dict[str, str] = {}  # by a function's name, why it went back to eager torch
        self.sizes: defaultdict[str, Sizes] = defaultdict(Sizes)
        self._notices = Notices()
        self._name = type(policy).__name__
        self._why_eager: str | None = None
        self.device = policy.device
        on_cpu, self.uses_graphs = policy.device.type == "cpu", has_graphs(policy.device)
        updates = steps * policy.cfg.updates_per_step(runtime.num_envs)
        worthwhile = self.required or updates >= (_WORTHWHILE_REPLAYS if self.uses_graphs else WORTHWHILE_UPDATES)
        acting_calls = steps / runtime.num_envs / max(runtime.collectors, 1)
        acts_often = acting_calls >= (_WORTHWHILE_REPLAYS if self.uses_graphs else WORTHWHILE_ACTING_CALLS)
        traceable = (TRACED_IN_ACTING | _NETWORKS).isdisjoint(users_code)
        can_compile = self.uses_graphs or (on_cpu and not missing_compiler())
        self.compiles_acting = bool(mode) and can_compile and traceable and (worthwhile or acts_often)
        self._compiles_others = bool(mode) and can_compile and traceable and worthwhile
        self.compiles = bool(mode) and runtime.learns
        if not self.compiles:
            return
        if unconsented := sorted((TRACED_IN_UPDATE | _NETWORKS).intersection(users_code)):
            consent = "set policy.model.compile=true" if unconsented == ["encoder"] else "pass compile=True"
            self.stay_eager(f"it has your own {' and '.join(unconsented)}; {consent} to let that be traced")
        elif not (on_cpu or self.uses_graphs):
            self.stay_eager("updates are compiled only on a CPU or with CUDA")
        elif policy.recurrent and not policy.takes_sequences:
            self.stay_eager("its model is recurrent, and how far that is unrolled differs from batch to batch")
        elif on_cpu and (reason := missing_compiler()):
            self.give_up(reason)
        elif not worthwhile:
            self.stay_eager("the run is too short to repay compiling; run.compile=true compiles it anyway")

    def allows(self, name: str) -> bool:
        """Whether the function of this name is compiled."""
        if name == UPDATE:
            return self.compiles
        return self.compiles_acting if name == ACTING else self._compiles_others and name not in self.mismatches

    def stay_eager(self, reason: str) -> None:
        if self.compiles:
            self.compiles, self._why_eager = False, reason

    def give_up(self, reason: str) -> None:
        """Compiling should have worked, and did not."""
        self._stop_if_required(reason)
        self.compiles = False
        self.warn(f"runs eagerly: {reason}")

    def state_dict(self) -> dict[str, Any]:
        """Compiled and eager code round differently, so a resumed run must choose between them as this would."""
        others = {name: each.state_dict() for name, each in self.sizes.items() if name != UPDATE and each.last}
        extras = {"mismatches": dict(self.mismatches), "others": others}
        return self.sizes[UPDATE].state_dict() | {key: value for key, value in extras.items() if value}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        saved = {UPDATE: state, **state.get("others", {})}
        for name in {*saved, *self.sizes}:
            self.sizes[name].load_state_dict(saved.get(name, Sizes().state_dict()))
        self.mismatches = dict(state.get("mismatches", {}))
        self.compiles_acting &= "acting" not in self.mismatches
        if "update" in self.mismatches:
            self.stay_eager(f"before it was saved, {self.mismatches['update']}")

    def _stop_if_required(self, reason: str) -> None:
        if self.required:
            raise ConfigError(f"Cannot compile {self._name}: {reason}. With run.compile=auto it runs eagerly.")

    def warn(self, message: str) -> None:
        self._notices.warn(f"{self._name} {message}.")

    def say(self, message: str) -> None:
        """Something is eager by design. That is a warning only if compiling was asked for."""
        self._notices.say(f"{self._name} {message}.", logging.WARNING if self.required else logging.INFO)

    def prepare(self) -> None:
        if self._why_eager is not None:
            self.say(f"runs eagerly: {self._why_eager}")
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
            if name == UPDATE and isinstance(error, TreadleError):
                raise
            reason = f"compiling failed with {type(error).__name__}: {in_one_line(error)}"
            if name == UPDATE:
                self._stop_if_required(reason)
            self._go_eager(name, reason)

    def compiling_acting(self) -> AbstractContextManager[None]:
        return self.compiling(ACTING)

    def _go_eager(self, name: str, reason: str) -> None:
        self.mismatches[name] = reason
        self.compiles &= name != UPDATE
        self.compiles_acting &= name != ACTING
        does = {UPDATE: "runs eagerly", ACTING: "acts through torch"}.get(name, f"runs its {name} eagerly")
        self.warn(f"{does}: {reason}")


def in_one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300].rstrip(".")
