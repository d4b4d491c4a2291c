"""Holding a stage to what it declares: its fields, the marks that it requires and forbids, and those that it adds."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from engine.runner import rules
from engine.runner.declaration import Declaration
from engine.runner.fields import BATCH_FIELDS, Field
from engine.runner.marks import Mark, check_known, marks_of
from engine.runner.roles import Role

if TYPE_CHECKING:
    from engine.runner.wiring import Wiring

_USUALLY_ADDED_BY = {
    Mark.COLLECTED: "a collector",
    Mark.FRAGMENTS: "a StepCollector",
    Mark.BY_POLICY: "a StepCollector with a PolicyGroup",
    Mark.ADAPTED_TO: "a TaskCollector",
    Mark.EXCHANGED: "a ContextExchanger",
    Mark.STORED: "a data_pusher",
    Mark.REPLAYED: "a sampler",
    Mark.WINDOWS: "a sampler with policy.nstep over 1",
    Mark.SEQUENCES: "a sampler with policy.sequence",
    Mark.REWARDED: "a reward_estimator",
    Mark.FOLDED: "nstep_reward_enhancer",
    Mark.POSTPROCESSED: "the postprocessor",
    Mark.TRAINED_ON: "the trainer",
}


def follow(wiring: "Wiring", declaration: Declaration) -> None:
    """Refuse the current stage if it is out of place, and otherwise record what it does to the fields."""
    arguments, stage = declaration.arguments, wiring.slot.name
    declared = {keyword: marks_of(marks, arguments) for keyword, marks in declaration.marks.items()}
    for keyword, marks in declared.items():
        check_known(marks, keyword, stage)
    resolved = {name: wiring.field_named(name) for name in (*declaration.reads, *declaration.writes)}
    reads, writes = (
        [found for name in names if (found := resolved[name])] for names in (declaration.reads, declaration.writes)
    )
    read = {name: wiring.read(name) for name in reads}
    if not any(declared.values()) or None in resolved.values():
        _write_unmarked(wiring, reads, writes, certain=declaration.wire is not None)
        return
    adds = [Mark(each) for each in declared["adds"]]
    taken, made = ([name for name in names if name in BATCH_FIELDS] for names in (reads, writes))
    if taken:
        data = rules.Data(taken[0], read[taken[0]])
    elif Mark.REPLAYED in adds:
        data = rules.Data("train_data", rules.drawn_from_replay(wiring, arguments))
    else:
        data = rules.Data(None, _done_so_far(wiring, arguments))
    for mark, fix in declared["forbids"].items():
        _forbid(wiring, data, mark, fix)
    for mark, fix in declared["requires"].items():
        _require(wiring, data, Mark(mark), fix, arguments)
    for mark in adds:
        rules.before_adding(mark, wiring, data, arguments)
    if taken and made and wiring.slot.roles == {Role.LEARNER, Role.COLLECTOR}:  # one of them, where its batch is
        on_learner = data.name == "train_data" or data.field.exchanged or Role.LEARNER in data.field.roles
        wiring.slot.roles = frozenset([Role.LEARNER if on_learner else Role.COLLECTOR])
    _write_unmarked(wiring, reads, [name for name in writes if name not in made], certain=False)
    for name in made:
        source = wiring.read(name) if name in reads else data.field if data.name else None
        wiring.write(name, *adds, source=source).certain &= source is not None or bool(adds)
    if taken and not made:
        data.field.marks.update(dict.fromkeys(adds, stage))
    wiring.notes.update(dict.fromkeys(adds, stage))
    for mark in adds:
        rules.after_adding(mark, wiring, data, made)


def _write_unmarked(wiring: "Wiring", reads: list[str], writes: list[str], certain: bool) -> None:
    for name in writes:
        if name in reads:
            wiring.edit(name)
        else:
            wiring.write(name).certain = certain


def _done_so_far(wiring: "Wiring", arguments: Mapping[str, Any]) -> Field:
    """For a stage that reads no batch. If it has a replay, only a fold before that is any concern of its."""
    marks: dict[str, str] = {mark: wiring.notes[mark] for mark in Mark if mark in wiring.notes}
    if rules.replay_of(arguments) is not None and rules.STORED_FOLDED not in wiring.notes:
        marks.pop(Mark.FOLDED, None)
    return Field("an earlier stage", frozenset(), marks, certain=not wiring.after_undeclared)


def _forbid(wiring: "Wiring", data: rules.Data, mark: str, fix: str) -> None:
    if not isinstance(mark, Mark):
        if known := wiring.fields.get(mark):
            fix = fix or "Put it before {by}, or take one of them out."
            wiring.refuse(f"cannot use ctx.{mark}, which {known.writer} writes", fix.replace("{by}", known.writer))
    elif by := data.field.marks.get(mark):
        problem = f"cannot take ctx.{data.name} from {by}, once it is" if data.name else f"follows {by}, whose data is"
        wiring.refuse(f"{problem} {mark}", fix.replace("{by}", by) or rules.how_to_precede(wiring, data, mark))


def _require(wiring: "Wiring", data: rules.Data, mark: Mark, fix: str, arguments: Mapping[str, Any]) -> None:
    if mark is Mark.COLLECTED and data.name is None:
        rules.needs_env_steps(wiring, fix)
    elif mark is Mark.STORED and (replay := rules.replay_of(arguments)) is not None:
        if not (rules.note_on(replay, Mark.STORED) in wiring.notes or wiring.after_undeclared):
            fix = fix or "Put a data_pusher before it, with the same buffer."
            wiring.refuse("needs a replay that no earlier stage fills", fix)
    elif mark not in data.field.marks and data.field.certain:
        adder = _USUALLY_ADDED_BY.get(mark, f"a stage that adds Mark.{mark.name}")
        lack = f"that from {data.field.writer} is not" if data.name else "no earlier stage makes it so"
        what = f"ctx.{data.name}" if data.name else "the data"
        wiring.refuse(f"needs {what} to be {mark}, and {lack}", fix or f"Put it after {adder}.")
