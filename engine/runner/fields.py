"""What the wiring check knows of the context's fields."""

from dataclasses import dataclass, field

from engine.runner.roles import Role

FRESH_FIELDS = ("trajectories", "episodes")
BATCH_FIELDS = (*FRESH_FIELDS, "train_data", "gradients")  # those that carry marks


@dataclass
class Field:
    """What is known of a context field at one point in the pipeline."""

    writer: str
    roles: frozenset[Role]
    marks: dict[str, str] = field(default_factory=dict)  # what was done to the data, and by which stage
    certain: bool = True  # false once an undeclared stage may have changed it
    exchanged: bool = False
    used: bool = False  # a later stage has read it, or may have
    readers: set[Role] = field(default_factory=set)  # the roles of those stages
