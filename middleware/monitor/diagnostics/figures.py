"""The figures of one measurement, under the names that they are logged by."""

import math

import numpy as np
import torch

from engine.data.batch import as_array
from engine.data.columns import Columns
from engine.envs.spaces import leaf_spaces
from middleware.monitor.diagnostics.probe import probed
from middleware.monitor.diagnostics.recent import (
    Recent,
    Stretches,
    predicted_and_realised,
    spread_over,
    stretches_from,
)
from policies.core.built import BuiltPolicy
from policies.core.contract import Policy
from policies.losses.explained_variance import explained_variance

_ROWS, _ROWS_IF_LARGE = 128, 32
_LARGE = 2_000  # numbers in an observation, as in an image


def figures_of(policy: Policy, recent: Recent, trained: Columns | None) -> dict[str, float]:
    """`trained` is the latest batch, whose rewards a stage may have changed. Values are in the rewards' own units."""
    narrow = recent.narrow
    rewards = np.append(narrow.reward, () if trained is None else _step_rewards(trained))
    figures = {"reward_min": float(rewards.min()), "reward_max": float(rewards.max())}
    if isinstance(policy, BuiltPolicy) and next(policy.model.parameters(), None) is not None:  # it has a network
        has_other_rewards = trained is not None and "env_reward" in trained and "cut" not in trained
        figures |= _of_networks(policy, recent, has_returns="cut" in narrow and not has_other_rewards)
    if "value" in narrow and "value_target" in narrow:  # those of the critic that the advantages came from
        figures["explained_variance"] = _explained(narrow.value, narrow.value_target)
        figures["largest_value"] = float(abs(narrow.value).max()) * _reward_scale(policy)
    return {name: figure for name, figure in figures.items() if not math.isnan(figure)}


def _step_rewards(batch: Columns) -> np.ndarray:
    """Without n-step sums and padding."""
    rewards = as_array(batch.nstep_reward[..., 0] if "nstep_reward" in batch else batch.reward)
    return rewards[as_array(batch.valid)] if rewards.ndim > 1 and "valid" in batch else rewards


def _of_networks(policy: BuiltPolicy, recent: Recent, has_returns: bool) -> dict[str, float]:
    narrow = recent.narrow
    starts = spread_over(len(narrow.reward), _ROWS_IF_LARGE if _is_large(policy) else _ROWS)
    stretches = stretches_from(narrow, starts) if has_returns and "value_target" not in narrow else None
    rows, place = np.unique(starts if stretches is None else np.append(starts, stretches.end), return_inverse=True)
    found = probed(policy, recent.read(rows))
    q, value = found.pop("q", None), found.pop("value", None)
    figures = {name: float(figure) for name, figure in found.items()}
    if (predicted := value if q is None else q) is None:
        return figures
    scale = _reward_scale(policy)
    at_start, at_end = np.split(predicted[place].astype(np.float64) * scale, [len(starts)])
    figures["largest_value"] = float(abs(at_start).max())
    if q is not None:
        figures |= _of_q(at_start, at_end, stretches)
    elif "value_target" in narrow:
        figures["explained_variance"] = _explained(at_start / scale, narrow.value_target[starts])
    elif stretches is not None:
        figures["explained_variance"] = _explained(at_start, stretches.reward + stretches.discount * at_end)
    return figures


def _of_q(at_start: np.ndarray, at_end: np.ndarray, stretches: Stretches | None) -> dict[str, float]:
    both = None if stretches is None else predicted_and_realised(stretches, at_start, at_end)
    return {"q": float(at_start.mean())} if both is None else dict(zip(("q", "realised_return"), both, strict=True))


def _explained(value: np.ndarray, target: np.ndarray) -> float:
    return float(explained_variance(torch.from_numpy(value), torch.from_numpy(target), math.nan))


def _reward_scale(policy: Policy) -> float:
    normalizer = policy.normalizer
    return float(normalizer.reward_scale()) if normalizer is not None and normalizer.scales_rewards else 1.0


def _is_large(policy: Policy) -> bool:
    return sum(math.prod(leaf.shape or ()) for _, leaf in leaf_spaces(policy.observation_space)) > _LARGE
