"""What looks wrong in a run's logged rows, and the setting to try."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

from engine.config.schema import setting

Row = Mapping[str, float | None]  # None stands for a number that was not finite

_LASTING = 3  # measurements in a row, before a state counts as the run's own
_LEAST_STEPS = 5_000  # a run that is shorter says little about its rewards
_COLLAPSED_ENTROPY, _COLLAPSED_STD, _SATURATED = 0.02, 0.01, 0.9
_EXPLODED = 10  # times the largest value that the rewards allow
_SWAMPING_LOSS = 5.0  # beside a policy loss, which is of the order of 1 at most
_NOISE_MARGIN, _KEPT_GAIN = 2.0, 0.1


@dataclass(frozen=True)
class Run:
    """One policy's view of a run."""

    rows: Sequence[Row]
    settings: Mapping[str, object]  # its group `policy`
    name: str | None = None  # among several policies
    action_size: int = 1
    shares_trunk: bool = False
    scales_rewards: bool = False
    has_target: bool = False
    collects: bool = True
    starts_trained: bool = False
    died: bool = False  # of a number that is not finite

    def series(self, name: str, is_own: bool = True) -> list[float]:
        key = f"{name}/{self.name}" if is_own and self.name else name
        return [math.inf if (value := row[key]) is None else value for row in self.rows if key in row]

    def lasting(self, figure: str) -> list[float]:
        """The latest measurements; none if there are too few."""
        latest = self.series(f"diagnostics/{figure}")[-_LASTING:]
        return latest if len(latest) == _LASTING else []

    def get(self, key: str) -> object:
        return setting(self.settings, key, None)

    def key(self, key: str) -> str:
        return f"agents.policies.{self.name}.{key}" if self.name else f"policy.{key}"

    def advice(self, *changes: tuple[str, str]) -> list[str]:
        """Those of these verbs and keys that this algorithm has. A key that is null there is left to it."""
        return [f"{verb} {self.key(key)}" for verb, key in changes if self.get(key) is not None]


Finding = tuple[str, list[str]]  # what looks wrong, and what to try


def findings_in(run: Run) -> dict[str, str]:
    """A message for each thing that looks wrong, by its name."""
    messages = {}
    for name, rule in _RULES.items():
        if found := rule(run):
            fault, advice = found
            whose = f"Policy {run.name}: " if run.name else ""
            trial = f" Try {', or '.join(advice)}." if advice else ""
            messages[f"{name}/{run.name}" if run.name else name] = f"{whose}{fault}{trial}"
    return messages


def is_stuck(returns: Sequence[float]) -> bool:
    """Whether the latest returns are no better than the first, or have lost nearly all of what was gained."""
    if len(returns) < _LASTING:
        return False
    later = returns[len(returns) // 2 :]
    noise = math.sqrt(fmean((after - before) ** 2 for before, after in pairwise(later)) / 2)
    gain = fmean(later[len(later) // 2 :]) - returns[0]
    return gain <= max(_NOISE_MARGIN * noise, _KEPT_GAIN * (max(returns) - returns[0]))


def _has_not_learned(run: Run) -> bool:
    """A policy that has found the answer is right to be sure of it, and to push as hard as it can."""
    returns = run.series("collect/return", is_own=False)
    is_zero_sum = run.name is not None and not any(returns)
    return not (run.starts_trained or is_zero_sum) and is_stuck(returns)


def _collapsed_entropy(run: Run) -> Finding | None:
    share, std = run.lasting("entropy_share"), run.lasting("action_std")
    if share and max(share) < _COLLAPSED_ENTROPY:
        level = f"it is {share[-1]:.1%} of a uniform policy's"
    elif std and max(std) < _COLLAPSED_STD and not _saturated_actions(run):
        level = f"the actions' deviation is {std[-1]:.2g} of half their range"
    else:
        return None
    if not _has_not_learned(run):
        return None
    advice = run.advice(("raising", "learn.entropy_weight"))
    if (is_tuned := run.get("auto_temperature")) is not None:
        advice.append(f"raising {run.key('learn.target_entropy' if is_tuned else 'learn.temperature')}")
    advice += run.advice(("lowering", "learn.learning_rate"))
    return f"The entropy has collapsed: {level}, and the return has not improved.", advice


def _exploding_values(run: Run) -> Finding | None:
    measured = [run.series(name) for name in ("diagnostics/largest_value", "train/q", "train/critic/q")]
    measured.append([math.sqrt(abs(loss)) for loss in run.series("train/value_loss")] if run.died else [])
    rewards = [*run.series("diagnostics/reward_min"), *run.series("diagnostics/reward_max")]
    returns, gamma = run.series("collect/return", is_own=False), run.get("discount_factor")
    if not (any(measured) and isinstance(gamma, float) and (rewards or (run.died and returns))):
        return None
    horizon = 1 / (1 - gamma) if gamma < 1 else max(run.series("collect/length", is_own=False), default=math.inf)
    # An entropy bonus is worth up to about 1 for each component of an action. Returns hold the rewards that are rare.
    most = max([horizon * max([run.action_size, *map(abs, rewards)]), *map(abs, returns)])
    if (value := max(abs(each[-1]) for each in measured if each)) <= _EXPLODED * most:
        return None
    advice = run.advice(("lowering", "learn.learning_rate"))
    if run.has_target:
        is_soft = run.get("learn.target_tau") != 1
        advice += run.advice(("lowering", "learn.target_tau") if is_soft else ("raising", "learn.target_period"))
    advice += run.advice(("lowering", "discount_factor"))
    return f"The values are exploding: they reach {value:.3g}, where the rewards allow about {most:.3g}.", advice


def _swamped_trunk(run: Run) -> Finding | None:
    weight, losses = run.get("learn.value_weight"), run.series("train/value_loss")
    weight = weight[-1][1] if isinstance(weight, list | tuple) else weight  # a schedule's last
    if not (run.shares_trunk and run.collects and isinstance(weight, float) and len(losses) >= _LASTING):
        return None
    later = sorted(losses[len(losses) // 2 :])
    if (loss := weight * later[len(later) // 2]) < _SWAMPING_LOSS or not _is_long_enough(run):
        return None
    advice = [] if run.scales_rewards else [f"{run.key('normalize.rewards')}=true"]
    return (
        f"The value loss swamps the layers that the actor shares with the critic: with its weight it is {loss:.3g}.",
        advice + run.advice(("lowering", "learn.value_weight")),
    )


def _no_reward(run: Run) -> Finding | None:
    returns = set(run.series("collect/return", is_own=False))
    lows, highs = run.series("diagnostics/reward_min"), run.series("diagnostics/reward_max")
    if not (run.collects and _is_long_enough(run) and len(returns) < 2):
        return None
    if not any([*returns, *lows, *highs]) and (highs or (returns and not run.name)):
        seen = "every reward was 0"
    elif returns and max(returns) < 0 and len({*lows, *highs}) == 1 and highs[0] < 0:
        seen = f"every step cost the same, and every episode returned {max(returns):.4g}"
    else:
        return None
    exploring = ("explore.sigma", "explore.epsilon", "explore.alpha", "learn.entropy_weight")
    advice = run.advice(*(("raising", key) for key in exploring))[:1]
    advice += [] if run.name or run.get("collect.tasks") else ["a bonus for novelty, with reward_model.type=rnd"]
    return f"No reward was ever seen: {seen}.", [*advice, "raising run.env_steps"]


def _saturated_actions(run: Run) -> Finding | None:
    shares = run.lasting("saturated_actions")
    if not (shares and min(shares) > _SATURATED and _has_not_learned(run)):
        return None
    advice = [f"{run.key('normalize.observations')}=true"] if run.get("normalize.observations") is False else []
    advice += run.advice(("lowering", "learn.actor_learning_rate"), ("lowering", "learn.learning_rate"))[:1]
    return f"The actions are saturated: {shares[-1]:.0%} lie at a bound, and the return has not improved.", advice


def _is_long_enough(run: Run) -> bool:
    return bool(run.rows and run.rows[-1].get("train_iter") and (run.rows[-1].get("env_step") or 0) >= _LEAST_STEPS)


_RULES: dict[str, Callable[[Run], Finding | None]] = {
    "no_reward": _no_reward,
    "exploding_values": _exploding_values,
    "swamped_trunk": _swamped_trunk,
    "saturated_actions": _saturated_actions,
    "collapsed_entropy": _collapsed_entropy,
}
