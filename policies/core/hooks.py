"""The functions that a policy is built from, and the values they return."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, Generic, TypedDict, TypeVar

from torch import Tensor, nn

from engine.data.columns import Columns
from policies.networks.distributions import ActionDistribution

Hook = Callable[..., Any]
AnyHook = TypeVar("AnyHook", bound=Hook)
P = TypeVar("P")  # the policy


@dataclass
class Loss:
    """What a loss function returns. A bare scalar tensor will do when there is nothing else."""

    value: Tensor
    stats: Mapping[str, Tensor] = field(default_factory=dict)
    priorities: Tensor | None = None  # one error per row, in batch order


LossFunction = Callable[[Any, Columns], Loss | Tensor]  # of the policy and a batch


@dataclass
class Phase:
    """One step of an update: a loss, and the parameters that it trains. An update runs its phases in order."""

    name: str
    loss_fn: LossFunction
    parameters: Iterable[Tensor]
    optimizer: Hook | None = None  # called as optimizer(parameters, lr=...), like torch.optim's; else learn.optimizer
    learning_rate: str = "learning_rate"  # a key of policy.learn
    every: int = 1  # updates


Scalars = Mapping[str, Tensor | float]
NewColumns = Mapping[str, Any]
PhaseGradients = Sequence[Tensor | None]


class HookArguments(TypedDict, Generic[P], total=False):
    """The arguments of `build_policy` that are functions, each of which takes the policy first, or classes."""

    # While building, in this order
    validate_spaces: Callable[[P], object] | None
    before_init: Callable[[P], object] | None
    make_model: Callable[[P], nn.Module | tuple[nn.Module, type[ActionDistribution]]] | None
    action_distribution: type[ActionDistribution] | None  # if make_model gives none; by default the space decides
    before_loss_init: Callable[[P], object] | None
    optimizer_fn: Callable[[P], Iterable[Phase] | Phase] | None
    after_init: Callable[[P], object] | None
    # While acting
    exploration_fn: Callable[[P, int], Mapping[str, float]] | None  # from env_step to step.exploration
    initial_state_fn: Callable[[P], object] | None  # an episode's first step.state, if the model has no memory
    action_sampler_fn: Callable[[P, Columns], NewColumns] | None  # from the step to columns, with "action"
    extra_action_out_fn: Callable[[P, Columns, Columns], NewColumns] | None  # gets the step and what was sampled
    # While learning
    postprocess_fn: Callable[[P, Columns, Mapping[str, Columns]], NewColumns | None] | None  # and other agents' rows
    noise_fn: Callable[[P, int], NewColumns | None] | None  # random draws for an update's rows; never traced
    prepare_batch_fn: Callable[[P, Columns], NewColumns | None] | None  # sees all rows, where learners share them out
    loss_fn: Callable[[P, Columns], Loss | Tensor] | None
    inner_loss_fn: Callable[[P, Columns], Loss | Tensor] | None  # what `adapt` steps down
    stats_fn: Callable[[P, Columns], Scalars] | None
    grad_stats_fn: Callable[[P, PhaseGradients], Scalars] | None
    gradients_fn: Callable[[P, PhaseGradients], PhaseGradients] | None
    apply_gradients_fn: Callable[[P, Any, PhaseGradients], object] | None  # gets the phase's optimiser
    update_fn: Callable[[P, Columns], Scalars | None] | None  # in place of phases
    after_training_pass: Callable[[P, Mapping[str, float]], object] | None  # gets the stats
    # For the diagnostics
    q_value_fn: Callable[[P, Columns], Tensor | None] | None  # Q(obs, action), in units of reward


HOOK_NAMES = tuple(HookArguments.__annotations__)


class Hooks(SimpleNamespace):
    """A policy class's hooks, as attributes. One that it lacks is None."""

    def __init__(self, **hooks: object) -> None:
        super().__init__(**{**dict.fromkeys(HOOK_NAMES), **hooks})


# Replacing one of these puts the user's code inside a trace.
TRACED_IN_ACTING = frozenset({"make_model", "action_distribution", "action_sampler_fn", "extra_action_out_fn"})
TRACED_IN_UPDATE = frozenset(
    {
        "make_model",
        "action_distribution",
        "optimizer_fn",
        "prepare_batch_fn",
        "loss_fn",
        "inner_loss_fn",
        "stats_fn",
        "grad_stats_fn",
        "gradients_fn",
        "apply_gradients_fn",
    }
)


def across_episodes(postprocess_fn: AnyHook) -> AnyHook:
    """Mark a `postprocess_fn` that stops its sums where `trace_continues` is false.

    It then gets all of a batch's fragments in one call, which is much faster than one call for each.
    """
    vars(postprocess_fn)["across_episodes"] = True
    return postprocess_fn


def reads_settings(*keys: str) -> Callable[[AnyHook], AnyHook]:
    """Mark a `make_model` with the keys under `policy` that it reads, such as "model.hidden_sizes".

    A change to any other key that shapes the built-in networks is then refused, since it would have no effect.
    """

    def mark(make_model: AnyHook) -> AnyHook:
        vars(make_model)["reads_settings"] = keys
        return make_model

    return mark
