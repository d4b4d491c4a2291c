"""The places in a pipeline where data and weights cross between roles. In one process nothing has to cross."""

from collections.abc import Iterable, Mapping
from typing import Any

from engine.runner.context import Context
from engine.runner.stage import stage
from engine.runner.wiring import Wiring
from middleware import flow
from policies.contract import Policy


def _refuse_if_alone(wiring: Wiring) -> None:
    if wiring.split and not wiring.connected:
        wiring.refuse(
            "has nothing to exchange with: this process has only some of the roles, and no other is connected",
            "Set no role, so that one process does everything.",
        )


def _wire_context(wiring: Wiring, arguments: Mapping[str, Any]) -> None:
    wiring.at_end(lambda: _refuse_if_alone(wiring))
    fields = arguments["fields"]
    named = [fields] if isinstance(fields, str) else list(fields or ())
    for name in dict.fromkeys([*(name for name in wiring.fields if name != "collect_kwargs"), *named]):
        wiring.read(name).exchanged = True


def _wire_model(wiring: Wiring, arguments: Mapping[str, Any]) -> None:
    wiring.notes[flow.SHARES_WEIGHTS] = wiring.slot.name


@stage(wire=_wire_context)
class ContextExchanger:
    """Passes what earlier stages wrote on to the roles of later ones. `fields` adds those of undeclared stages."""

    def __init__(self, fields: Iterable[str] | None = None) -> None:
        self.fields = fields

    def __call__(self, ctx: Context) -> None:
        """The roles share this process, and so the context."""


@stage(wire=_wire_model)
class ModelExchanger:
    """Gives collectors and evaluators the learner's weights."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy

    def __call__(self, ctx: Context) -> None:
        """The roles share this process, and so the policy."""
