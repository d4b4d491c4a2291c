"""The rules that come with each mark. They hold for every stage that adds it, built in or not."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from engine.config.schema import setting
from engine.notices import log
from engine.runner.fields import FRESH_FIELDS, Field
from engine.runner.marks import FRESH_DATA, Mark
from engine.runner.placement import lead_roles

if TYPE_CHECKING:
    from engine.runner.wiring import Wiring

# Marks that only the check itself adds
LOOPED = "left by a loop's last round"
_SUMMED = "summed into another batch"
# Notes on the pipeline. Each mark that has been added is one too.
STORED_FOLDED = "folded before replay"
AWAITS_ERRORS = "awaits the errors of its batch"
SHARES_WEIGHTS = "shares weights"

_REWARDS_USED = (Mark.FOLDED, Mark.POSTPROCESSED, _SUMMED, Mark.TRAINED_ON)
_TOO_LATE: dict[Mark, tuple[Sequence[str], str]] = {  # to add a mark once the batch has one of these
    Mark.RELABELLED: ((*_REWARDS_USED, Mark.REWARDED), "cannot relabel ctx.{name}: {by} has used its old goals"),
    Mark.REWARDED: (_REWARDS_USED, "changes the rewards in ctx.{name} after {by} has used them"),
    Mark.FOLDED: (_REWARDS_USED, "folds ctx.{name} after {by} has used it"),
}
_WITHOUT_REWARD_MODELS = {
    Mark.IMAGINED: ("would have {by} take imagined rows for real ones", "Use one of the two."),
    Mark.ADAPTED_TO: ("adapts to rewards that {by} has not changed", "Shape them in env.wrappers instead."),
}


class Data(NamedTuple):
    """The batch that a stage works on, as the stage gets it. `name` is None if there is none."""

    name: str | None
    field: Field


def note_on(thing: object, fact: str) -> str:
    """The key of a note about one particular object."""
    return f"{fact} {id(thing)}"


def replay_of(arguments: Mapping[str, Any]) -> Any:
    """A stage's `buffer_`, or the `buffer` that another of its arguments holds. None if it has neither."""
    held = (getattr(each, "buffer", None) for each in arguments.values())
    return arguments.get("buffer_", next((each for each in held if hasattr(each, "push")), None))


def before_adding(mark: Mark, wiring: "Wiring", data: Data, arguments: Mapping[str, Any]) -> None:
    if mark is Mark.FOLDED:
        _fold(wiring, data)
    if mark in _TOO_LATE and data.name:
        later, problem = _TOO_LATE[mark]
        if found := next((each for each in later if each in data.field.marks), None):
            by = data.field.marks[found]
            wiring.refuse(problem.format(name=data.name, by=by), how_to_precede(wiring, data, found))
    if mark in _WITHOUT_REWARD_MODELS:
        _refuse_reward_models(wiring, *_WITHOUT_REWARD_MODELS[mark])
    if mark is Mark.COLLECTED:
        _collect(wiring)
    if mark in (Mark.COLLECTED, Mark.EVALUATED):
        _act(wiring, arguments)
    if mark is Mark.STORED:
        _store(wiring, data, replay_of(arguments))
    if mark is Mark.TRAINED_ON and data.name:
        _train(wiring, data)


def after_adding(mark: Mark, wiring: "Wiring", data: Data, made: Sequence[str]) -> None:
    """`made` are the fields of batches that the stage has written."""
    if mark is Mark.POSTPROCESSED and data.name and made and data.name not in made:
        data.field.marks[_SUMMED] = wiring.slot.name
    if mark is Mark.BY_POLICY and "episodes" in made:
        wiring.refuse("cannot collect for several agents", "Use StepCollector, and episode_joiner in for_policy.")
    for name in made if mark is Mark.FOLDED else ():
        wiring.fields[name].marks.pop(Mark.WINDOWS, None)


def how_to_precede(wiring: "Wiring", data: Data, mark: str) -> str:
    """The fix for a stage that has come after this mark."""
    by = data.field.marks[mark]
    if mark == Mark.FOLDED and Mark.REPLAYED in data.field.marks and wiring.notes.get(STORED_FOLDED) == by:
        return f"Move {by} from before replay to after {wiring.slot.name}."
    if data.name == "train_data" and wiring.fields["train_data"].writer == by and mark == Mark.POSTPROCESSED:
        return f"Put it before {by}. There, a stage of yours reads and writes '{FRESH_DATA}'."
    return f"Put it before {by}."


def drawn_from_replay(wiring: "Wiring", arguments: Mapping[str, Any]) -> Field:
    """What a sampler draws, by its `cfg` and its replay."""
    stage, cfg, replay = wiring.slot.name, arguments.get("cfg", {}), replay_of(arguments)
    if waiting := wiring.notes.get(AWAITS_ERRORS):
        wiring.refuse(
            f"draws a new ctx.train_data while {waiting} still waits to write back its priorities",
            "Give each sampler and its trainer an update_loop of their own.",
        )
    if getattr(replay, "prioritized", False) or setting(cfg, "replay.prioritized", False):
        wiring.notes[AWAITS_ERRORS] = stage
    if (earlier := wiring.fields.get("train_data")) and not earlier.used:
        wiring.refuse(
            f"draws a new ctx.train_data before anything has trained on the one from {earlier.writer}",
            f"Use one sampler, and put {stage} first among the stages that prepare a batch.",
        )
    drawn = Field(stage, wiring.slot.roles, {Mark.REPLAYED: stage}, certain="cfg" in arguments)
    if STORED_FOLDED in wiring.notes or getattr(replay, "folded", False):
        drawn.marks[Mark.FOLDED] = wiring.notes.get(STORED_FOLDED, "an earlier run")
    elif setting(cfg, "policy.nstep", 1) > 1:
        drawn.marks[Mark.WINDOWS] = stage
    if setting(cfg, "policy.sequence", None) is not None:
        drawn.marks[Mark.SEQUENCES] = stage
        if folder := drawn.marks.get(Mark.FOLDED):
            wiring.refuse(
                f"draws sequences, whose rows must follow one another, but {folder} has moved each next_obs",
                "Put nstep_reward_enhancer after the sampler.",
            )

    def is_filled() -> None:
        if not (note_on(replay, Mark.STORED) in wiring.notes or wiring.after_undeclared or len(replay)):
            fix = "Give a data_pusher the same buffer."
            wiring.refuse("draws ctx.train_data from a replay that nothing fills", fix)

    if replay is not None:
        wiring.at_end(is_filled)
    return drawn


def needs_env_steps(wiring: "Wiring", fix: str) -> None:
    """`ctx.env_step` lasts from one iteration to the next, so it may be counted anywhere."""

    def check() -> None:
        if not (Mark.COLLECTED in wiring.notes or "env_step" in wiring.fields or wiring.after_undeclared):
            problem = "goes by environment steps, but no stage counts them in ctx.env_step"
            wiring.refuse(problem, fix or "Add a collector.")

    wiring.at_end(check)


def _collect(wiring: "Wiring") -> None:
    for name in FRESH_FIELDS:
        if (earlier := wiring.fields.get(name)) and not earlier.used:
            wiring.refuse(f"collects before anything has read ctx.{name} from {earlier.writer}", "Use one collector.")
    if "collect_kwargs" in wiring.fields:
        wiring.read("collect_kwargs")


def _act(wiring: "Wiring", arguments: Mapping[str, Any]) -> None:
    if "envs" in arguments:
        _needs_own_envs(wiring, arguments["envs"])

    def gets_weights() -> None:
        elsewhere = wiring.run.processes == 1 or wiring.slot.roles.isdisjoint(lead_roles(wiring.run))
        if wiring.split and elsewhere and SHARES_WEIGHTS not in wiring.notes:
            wiring.refuse("would never get the learner's weights", "Put a ModelExchanger(policy) before it.")

    wiring.at_end(gets_weights)


def _needs_own_envs(wiring: "Wiring", envs: object) -> None:
    """Two stages would break into one another's episodes."""
    if not hasattr(envs, "example"):
        if wiring.slot.active:
            wiring.refuse(f"was given {envs!r} for its environments", "Give it make_envs(cfg, env=...).")
        return
    key = note_on(envs.example.unwrapped, "steps")
    if key in wiring.notes:
        wiring.refuse(
            f"would step the same environments as {wiring.notes[key]}",
            "Give each its own, from make_envs(cfg) and make_envs(cfg, evaluation=True).",
        )
    wiring.notes[key] = wiring.slot.name


def _store(wiring: "Wiring", data: Data, replay: object) -> None:
    if data.name and (rewarder := data.field.marks.get(Mark.REWARDED)):
        wiring.refuse(
            f"would store ctx.{data.name} with the rewards of {rewarder}, which go stale in replay",
            f"Put {rewarder} after the sampler.",
            misplaced=rewarder,
        )
    wiring.notes[note_on(replay, Mark.STORED)] = wiring.slot.name
    if data.name and Mark.FOLDED in data.field.marks:
        wiring.notes[STORED_FOLDED] = data.field.marks[Mark.FOLDED]


def _fold(wiring: "Wiring", data: Data) -> None:
    if data.name and (earlier := data.field.marks.get(Mark.FOLDED)):
        wiring.refuse(f"would fold ctx.{data.name} again after {earlier}", "Use it once: before replay, or after.")
    if data.name in FRESH_FIELDS and (pusher := wiring.notes.get(Mark.STORED)):
        wiring.refuse(
            f"folds ctx.{data.name} after {pusher} has stored it, to no effect",
            f"Put it before {pusher}, or after the sampler.",
        )


def _train(wiring: "Wiring", data: Data) -> None:
    batch = data.field
    if loop := batch.marks.get(LOOPED):
        wiring.refuse(f"would train on only the last ctx.{data.name} that {loop} draws", "Move it into the loop.")
    rewarder, traced = wiring.notes.get(Mark.REWARDED), batch.certain or Mark.REPLAYED in batch.marks
    if rewarder and traced and Mark.REWARDED not in batch.marks:
        fix = f"Put {rewarder} after {batch.writer}."
        if Mark.REPLAYED in batch.marks:
            fix = f"Put {rewarder} after {batch.marks[Mark.REPLAYED]}. There, a stage of yours works on train_data."
        if data.name == "gradients":
            fix = "Reward models run on the learner, so use postprocessor and trainer."
        wiring.refuse(f"gets ctx.{data.name} without the rewards of {rewarder}", fix, misplaced=rewarder)

    def nothing_is_lost() -> None:
        for name in (*FRESH_FIELDS, "train_data"):
            if (last := wiring.fields.get(name)) and not last.used:
                wiring.refuse(
                    f"never sees what {last.writer} puts in ctx.{name}, since no later stage reads it",
                    f"Put {last.writer} earlier.",
                    misplaced=last.writer,
                )
        last = wiring.fields.get("train_data")
        if last and last is not batch and wiring.trained is batch and Mark.TRAINED_ON in last.marks:
            # Only a warning, since the stage that reads it may be a learner that does not say so.
            log.warning(
                f"{last.writer} changes ctx.train_data after {wiring.slot.name} has trained on it. Put it earlier, or "
                "give the later stage that trains on it adds=Mark.TRAINED_ON."
            )

    wiring.trained = batch
    if data.name == "train_data":
        wiring.at_end(nothing_is_lost)


def _refuse_reward_models(wiring: "Wiring", problem: str, fix: str) -> None:
    def check() -> None:
        if rewarder := wiring.notes.get(Mark.REWARDED):
            wiring.refuse(problem.format(by=rewarder), fix, misplaced=rewarder)

    wiring.at_end(check)
