"""The words in which stages tell the wiring check what they did to the data."""

from typing import Any

from engine.data.columns import Columns
from engine.envs.agents import AgentEnvs
from engine.envs.make import Envs
from engine.runner.context import Context, peek
from engine.runner.placement import lead_roles
from engine.runner.wiring import Wiring

# Marks on a field
FRAGMENTS = "cut into fragments"
BY_POLICY = "split by policy"
REPLAYED = "drawn from replay"
WINDOWS = "in windows"
SEQUENCES = "in sequences"
FOLDED = "folded over n steps"
REWARDED = "given a model's reward"
POSTPROCESSED = "postprocessed"
TRAINED_ON = "trained on"
LOOPED = "left by a loop's last round"
# Notes on the pipeline; FOLDED and REWARDED serve as notes too
PUSHED = "pushed to replay"
COUNTS_STEPS = "counts environment steps"
AWAITS_ERRORS = "awaits the errors of its batch"
RELABELS = "relabels goals"
SELF_IMITATES = "imitates its own best episodes"
IMAGINES = "imagines rows"
IMAGINES_TASKS = "imagines tasks"
FITS_MODELS = "fits models"
HAS_LADDER = "gives each collector its epsilon"
SHARES_WEIGHTS = "shares weights"
NEEDS_LOCKSTEP = "needs data from its present weights"  # the note names the policy

# The fields that collectors write, and the time axis of each.
TIME_AXIS = {"trajectories": 0, "episodes": 1}


def note_on(thing: Any, fact: str) -> str:
    """The key of a note about one particular object."""
    return f"{fact} {id(thing)}"


def collected(ctx: Context) -> tuple[str, Any]:
    """The name and value of the field that holds this iteration's fresh data. The value may be None."""
    return ("trajectories", ctx.trajectories) if ctx.episodes is None else ("episodes", ctx.episodes)


def fragments_in(trajectories: Columns) -> list[Columns]:
    """The one [T, streams] fragment, or with several agents each policy's."""
    is_one = "reward" in trajectories and not isinstance(trajectories["reward"], dict)
    return [trajectories] if is_one else list(trajectories.values())


def first_stream(fragment: Any) -> int:
    """Which environment a fragment's first column is. It tells apart the collectors whose fragments take turns."""
    return int(fragment["stream"][0, 0]) if "stream" in fragment else 0


def collected_field(wiring: Wiring) -> str:
    """The field that the collector before this stage writes, which the stage hereby reads."""
    name = "episodes" if "episodes" in wiring.fields else "trajectories"
    if BY_POLICY in wiring.read(name, "Put a StepCollector or an EpisodeCollector earlier.").marks:
        wiring.refuse(f"gets several policies' data in ctx.{name}", "Put it in for_policy(policies, name, ...).")
    return name


def enhanced_field(wiring: Wiring) -> str | None:
    """Where an enhancer works: on the training batch if there is one by now, else on fresh data.

    None if an undeclared stage leaves that open until the pipeline runs.
    """
    if "train_data" in wiring.fields:
        return "train_data"
    if wiring.after_undeclared and PUSHED in wiring.notes:
        return "train_data"
    if wiring.after_undeclared and TIME_AXIS.keys().isdisjoint(wiring.fields):
        return None
    if TIME_AXIS.keys().isdisjoint(wiring.fields) and wiring.is_given("train_data"):
        return "train_data"
    return collected_field(wiring)


def enhanced_now(ctx: Context, wired: str | None) -> tuple[str, Any]:
    """The name of the field that `enhanced_field` chose, or failing that the one that has data, and a `peek` at it."""
    name = wired or ("train_data" if peek(ctx, "train_data") is not None else collected(ctx)[0])
    return name, peek(ctx, name)


def needs_env_steps(wiring: Wiring, why: str) -> None:
    """Refuse a pipeline in which `ctx.env_step` never moves."""

    def check() -> None:
        counted = COUNTS_STEPS in wiring.notes or "env_step" in wiring.fields or wiring.after_undeclared
        if not counted:
            wiring.refuse(f"{why}, but no stage counts them in ctx.env_step", "Add a collector.")

    wiring.at_end(check)


def needs_weights(wiring: Wiring) -> None:
    """Refuse a stage that acts away from the learner, with no exchanger for the weights."""

    def check() -> None:
        elsewhere = wiring.run.processes == 1 or wiring.slot.roles.isdisjoint(lead_roles(wiring.run))
        if wiring.split and elsewhere and SHARES_WEIGHTS not in wiring.notes:
            wiring.refuse("would never get the learner's weights", "Put a ModelExchanger(policy) before it.")

    wiring.at_end(check)


def needs_own_envs(wiring: Wiring, envs: Any) -> None:
    """Refuse environments that another stage steps too: each would break into the other's episodes."""
    if not isinstance(envs, Envs | AgentEnvs):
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
