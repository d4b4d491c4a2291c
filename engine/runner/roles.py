"""What a process is for, and where it stands among the others."""

from dataclasses import dataclass
from enum import StrEnum


class Role(StrEnum):
    """The job of a process. A run in one process has all three."""

    LEARNER = "learner"
    COLLECTOR = "collector"
    EVALUATOR = "evaluator"


@dataclass
class Router:
    """`is_active` is true when other processes take part in the task."""

    is_active: bool = False
    node_id: int = 0  # among all processes: the learners, then the evaluator, then the collectors
    index: int = 0  # among those of its role
    restarts: int = 0
