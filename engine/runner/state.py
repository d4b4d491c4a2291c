"""What of a task belongs in a checkpoint."""

import inspect
from collections import Counter
from collections.abc import Mapping
from typing import Any

from engine.data.trees import split_tree
from engine.errors import TreadleError
from engine.notices import Notices, log
from engine.runner.context import COUNTERS, Context
from engine.runner.declaration import declaration_of
from engine.runner.pipeline import Pipeline


def stateful_parts(pipeline: Pipeline) -> dict[str, Any]:
    """Each object with a `state_dict`, once. A stage goes by its name, a stage's argument by its parameter's."""
    parts: dict[str, Any] = {}
    stages = [slot for _, slot in pipeline.walk() if slot.active]
    for slot in stages:
        declaration = declaration_of(slot.middleware)
        arguments = declaration.arguments.items() if declaration else ()
        own = slot.middleware if declaration else getattr(slot.middleware, "__self__", slot.middleware)
        for name, part in [*arguments, (slot.name, own)]:
            if not hasattr(part, "state_dict") or inspect.isclass(part) or any(_has(p, part) for p in parts.values()):
                continue
            if not hasattr(part, "load_state_dict"):
                raise TreadleError(f"{name} has state_dict but no load_state_dict, so it could not resume. Add it.")
            name = getattr(part, "checkpoint_name", name)
            taken = sum(key.partition("#")[0] == name for key in parts)
            parts[f"{name}#{taken + 1}" if taken else name] = part
    return parts


def training_statistics(pipeline: Pipeline) -> list[Any]:
    """The running statistics of the wrappers that this process's collector sees its environments through."""
    return getattr(stateful_parts(pipeline).get("envs"), "statistics", list)()


def _has(saved: Any, part: Any) -> bool:
    """A part lists in `holds` the objects whose state is within its own."""
    return part is saved or any(part is held for held in getattr(saved, "holds", ()))


def load_parts(pipeline: Pipeline, saved: Mapping[str, Any], all_of_them: bool) -> None:
    """A part that `may_start_fresh` is one that a later release added to a pipeline by itself."""
    parts = {
        name: part
        for name, part in stateful_parts(pipeline).items()
        if name in saved or not getattr(part, "may_start_fresh", False)
    }
    new, gone = sorted(parts.keys() - saved.keys()), sorted(saved.keys() - parts.keys()) if all_of_them else []
    if new or gone:
        fault = f"it has nothing for {', '.join(new)}" if new else f"nothing here takes its {', '.join(gone)}"
        raise TreadleError(
            f"The saved state is of another pipeline: {fault}. Resume a run with the script or command that began it."
        )
    for name, part in parts.items():
        part.load_state_dict(saved[name])


def stage_names(pipeline: Pipeline) -> list[str]:
    return [slot.name for _, slot in pipeline.walk() if slot.name != "progress_bar"]


def compare_stages(pipeline: Pipeline, saved: list[str], strict: bool) -> None:
    """A stage with no state can change what is learned too. A script's author may mean to drop one."""
    if gone := ", ".join(Counter(saved) - Counter(stage_names(pipeline))):
        if strict:
            raise TreadleError(f"This run had stages of its own ({gone}). Go on with `treadle run SCRIPT --resume`.")
        log.warning(f"The run was saved with stages that the pipeline now lacks: {gone}.")


def kept_fields(ctx: Context, notices: Notices) -> dict[str, Any]:
    fields = {}
    for name in sorted(ctx.kept.intersection(vars(ctx)).difference(COUNTERS)):
        try:
            split_tree(getattr(ctx, name), f"ctx.{name}", "save")
        except TreadleError as error:
            notices.warn(f"{error} A resumed run will start without ctx.{name}.")
        else:
            fields[name] = getattr(ctx, name)
    return fields
