"""Finding the stages and shared objects whose state belongs in a checkpoint."""

import inspect
from typing import Any

from engine.runner.declaration import declaration_of
from engine.runner.pipeline import Pipeline


def stateful_parts(pipeline: Pipeline) -> dict[str, Any]:
    """Each object with a `state_dict`, once. A stage goes by its name, a stage's argument by its parameter's."""
    parts: dict[str, Any] = {}
    stages = [slot for _, slot in pipeline.walk() if slot.active]
    for slot in stages:
        declaration = declaration_of(slot.middleware)
        arguments = declaration.arguments.items() if declaration else ()
        for name, part in [*arguments, (slot.name, slot.middleware)]:
            if not hasattr(part, "state_dict") or inspect.isclass(part) or any(part is p for p in parts.values()):
                continue
            name = getattr(part, "checkpoint_name", name)
            taken = sum(key.partition("#")[0] == name for key in parts)
            parts[f"{name}#{taken + 1}" if taken else name] = part
    return parts
