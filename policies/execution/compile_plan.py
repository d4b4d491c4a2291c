"""Deciding where a policy runs, and which of its parts are compiled."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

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


class CompilePlan:
    """`compiles` and `compiles_acting` say whether the update is compiled and whether acting is."""

    def __init__(self, policy: BuiltPolicy, users_code: Collection[str]) -> None:
        runtime = policy.runtime
        mode, steps = runtime.compile, runtime.env_steps
        self.required = mode is True
        self.mismatches: dict[str, str] = {}  # why the "update" or "acting" went back to eager torch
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

    def stay_eager(self, reason: str) -> None:
        if self.compiles:
            self.compiles, self._why_eager = False, reason

    def give_up(self, reason: str) -> None:
        """Compiling should have worked, and did not."""
        self._stop_if_required(reason)
        self.compiles = False
        self.warn(f"runs eagerly: {reason}")

    def recall(self, mismatches: Mapping[str, str]) -> None:
        """What a saved run had gone back to running eagerly stays so, or it would round in another way."""
        self.mismatches = dict(mismatches)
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
    def compiling(self) -> Iterator[None]:
        """Give up compiling if the work inside fails."""
        try:
            yield
        except TreadleError:
            raise
        except PythonStateError as error:
            self.compiles, self.mismatches["update"] = False, str(error)
            self.warn(f"runs eagerly: {error}")
        except MismatchError as error:
            self.give_up(f"its compiled update is not the eager one: {error}")
            self.mismatches["update"] = str(error)
        except Exception as error:
            self.give_up(f"compiling failed with {type(error).__name__}: {in_one_line(error)}")

    @contextmanager
    def compiling_acting(self) -> Iterator[None]:
        """Act eagerly from now on if the work inside fails."""
        try:
            yield
        except PythonStateError as error:
            self.compiles_acting, self.mismatches["acting"] = False, str(error)
            self.warn(f"acts through torch: {error}")
        except MismatchError as error:
            reason = f"its compiled acting is not the eager one: {error}"
            self._stop_if_required(reason)
            self.compiles_acting, self.mismatches["acting"] = False, str(error)
            self.warn(f"acts through torch: {reason}")
        except Exception as error:
            self.compiles_acting = False
            self.warn(f"acts through torch, which is slower: {in_one_line(error)}")


def in_one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300].rstrip(".")
