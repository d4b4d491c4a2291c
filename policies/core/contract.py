"""What the stages ask of a policy."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import numpy as np
from gymnasium import Space
from torch import Tensor

from policies.core.agent_assignment import AgentAssignment
from policies.core.normalizer import Normalizer
from policies.core.settings import TrainsOn

Recipe = str | Callable[..., Iterable[object]]
Stages = Mapping[str, object]
Gradients = dict[str, list[Tensor | None]]  # by phase, in the order of its parameters


class Policy(ABC):
    """Acts and learns. `build_policy` makes one from functions, which is easier than subclassing.

    A batch may be a treetensor or a dict of columns. One thread may act while another learns or sets weights.
    """

    checkpoint_name: ClassVar[str] = "policy"
    trains_on: ClassVar[TrainsOn] = "fragments"
    tolerates_lag: ClassVar[bool] = False  # it may train on fresh data from weights some updates old
    recipe: ClassVar[Recipe | None] = None  # the pipeline that trains it; by default the usual one for `trains_on`
    stages: ClassVar[Stages] = {}  # what it adds to that, as a config's `stages` does
    observation_space: Space
    action_space: Space
    cfg: Any = None  # its checked settings, the config's group `policy`, if it has any
    postprocesses: bool = False  # its loss needs columns that `postprocess_trajectory` adds
    stops_at_target_kl: bool = True  # false if `policy.learn.target_kl` is a setting of its own, and ends no epochs
    needs_order: bool = False  # its loss runs along time, so a batch's rows must stay in order, each stream `cut`
    takes_sequences: bool = False  # its batches are [sequences, steps] from replay, as `policy.sequence` lays out
    adapts: bool = False  # it has `adapt`
    adapts_to_tasks: bool = False  # those are the environment's own, so it is evaluated after adapting to one
    normalizer: Normalizer | None = None  # its statistics, if `policy.normalize` asks for any
    seat: AgentAssignment | None = None  # its place among several agents
    _unwatched_properties = ("target",)  # compiled code is checked for changes to the other properties

    @abstractmethod
    def compute_actions(
        self,
        obs: Any,
        state: Any = None,
        prev_action: np.ndarray | None = None,
        prev_reward: np.ndarray | None = None,
        explore: bool = True,
        *,
        params: Mapping[str, Tensor] | list[Mapping[str, Tensor]] | None = None,
        **exploration: float,
    ) -> tuple[np.ndarray, Any, dict[str, np.ndarray]]:
        """Actions, the next recurrent state and extra columns for a batch of observations, all as arrays.

        `params` stands in for the model's weights during this call; a list shares the rows out evenly, in order.
        `exploration` overrides the values that `exploration()` gives.
        """

    def get_initial_state(self) -> Any:
        """One environment's recurrent state at the start of an episode, with no batch axis; None without recurrence."""
        return None

    def exploration(self, env_step: int) -> dict[str, float]:
        """The scheduled exploration arguments of `compute_actions` at this step."""
        return {}

    def postprocess_trajectory(self, batch: Any, other_agent_batches: Mapping[str, Any] | None = None) -> Any:
        """Add the columns that the loss needs to rows in time order, once their rewards are final."""
        return batch

    def prepare(self) -> None:  # noqa: B027 (optional)
        """Do slow set-up ahead of the first step."""

    def advance(self, env_step: int) -> None:  # noqa: B027 (optional)
        """Move schedules, and whatever else counts environment steps, to this step."""

    @abstractmethod
    def learn_on_batch(self, batch: Any) -> dict[str, Any]:
        """Make one update. Returns stats as floats, and under `priority` an array of errors if the loss gives any."""

    def adapt(self, batch: Any, params: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
        """`params` for one task: a step on its postprocessed rows, from these or the policy's own, which stay."""
        raise NotImplementedError(f"{type(self).__name__} does not adapt.")

    def end_training_pass(self, stats: Mapping[str, float]) -> None:  # noqa: B027 (optional)
        """Adapt coefficients once a batch has had all its epochs. `stats` are the means over the last epoch."""

    def compute_gradients(self, batch: Any) -> tuple[Gradients, dict[str, Any]]:
        """The gradients and stats of `learn_on_batch`, with no weight changed."""
        raise NotImplementedError(f"{type(self).__name__} has no gradients.")

    def apply_gradients(self, gradients: Gradients) -> None:
        """Finish the update that `compute_gradients` began, here or in another copy."""
        raise NotImplementedError(f"{type(self).__name__} has no gradients.")

    @abstractmethod
    def get_weights(self) -> dict[str, Tensor]:
        """A detached copy of all that acting needs."""

    @abstractmethod
    def set_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Load weights in place."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """A copy of all that learning depends on: weights, targets, optimisers, coefficients and generators."""

    @abstractmethod
    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...
