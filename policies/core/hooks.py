"""The functions that a policy is built from, and the values they return."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import Tensor

Hook = Callable[..., Any]
AnyHook = TypeVar("AnyHook", bound=Hook)


@dataclass
class Loss:
    """What a loss function returns. A bare scalar tensor will do when there is nothing else."""

    value: Tensor
    stats: Mapping[str, Tensor] = field(default_factory=dict)
    priorities: Tensor | None = None  # one error per row, in batch order


@dataclass
class Phase:
    """One step of an update: a loss, and the parameters that it trains. An update runs its phases in order."""

    name: str
    loss_fn: Hook
    parameters: Iterable[Tensor]
    optimizer: Hook | None = None  # called as optimizer(parameters, lr=...), like torch.optim's; else learn.optimizer
    learning_rate: str = "learning_rate"  # a key of policy.learn
    every: int = 1  # updates


@dataclass(frozen=True)
class Hooks:
    """The arguments of `build_policy` that are functions, each of which takes the policy first, or classes."""

    # While building, in this order
    validate_spaces: Hook | None = None  # (policy)
    before_init: Hook | None = None  # (policy)
    make_model: Hook | None = None  # (policy) -> module, or (module, distribution class)
    action_distribution: Hook | None = None  # the class, if make_model gives none; by default the space decides
    before_loss_init: Hook | None = None  # (policy)
    optimizer_fn: Hook | None = None  # (policy) -> phases
    after_init: Hook | None = None  # (policy)
    # While acting
    exploration_fn: Hook | None = None  # (policy, env_step) -> step.exploration; by default policy.explore's values
    initial_state_fn: Hook | None = None  # (policy) -> an episode's first step.state, if the model has no memory
    action_sampler_fn: Hook | None = None  # (policy, step) -> columns, with "action"
    extra_action_out_fn: Hook | None = None  # (policy, step, sampled) -> columns
    # While learning
    postprocess_fn: Hook | None = None  # (policy, batch, other_agent_batches) -> columns
    noise_fn: Hook | None = None  # (policy, rows) -> columns of random draws for one update; never traced
    prepare_batch_fn: Hook | None = None  # (policy, batch) -> columns; sees all rows, where learners share them out
    loss_fn: Hook | None = None  # (policy, batch) -> Loss or scalar
    inner_loss_fn: Hook | None = None  # (policy, batch) -> Loss or scalar; what `adapt` steps down
    stats_fn: Hook | None = None  # (policy, batch) -> scalars
    grad_stats_fn: Hook | None = None  # (policy, gradients) -> scalars
    gradients_fn: Hook | None = None  # (policy, gradients) -> gradients
    apply_gradients_fn: Hook | None = None  # (policy, optimizer, gradients)
    update_fn: Hook | None = None  # (policy, batch) -> stats; in place of phases
    after_training_pass: Hook | None = None  # (policy, stats)


# Replacing one of these puts the user's code inside a trace, which needs the user's consent.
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
