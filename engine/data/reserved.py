"""The names of columns that Treadle's own stages write, or give a meaning to.

A policy may record `gamma`, each row's own discount factor, and `bonus_scale`, which multiplies a reward model's bonus.
"""

from collections.abc import Iterable

from engine.errors import TreadleError

ENVIRONMENT_COLUMNS = frozenset({"obs", "action", "reward", "next_obs", "terminated", "truncated", "discount", "valid"})
_OF_STAGES = {
    "collectors and exchangers": ("restarted", "stream", "streams", "env_info"),
    "replay": ("weight", "row_id"),
    "reward models": ("env_reward", "bonus"),
    "the n-step fold": ("nstep_reward", "value_gamma", "span"),
    "the postprocessor": ("cut",),
}
RESERVED_COLUMNS = (ENVIRONMENT_COLUMNS - {"action"}).union(*_OF_STAGES.values())  # the action is the policy's own


def refuse_reserved(policy: object, recorded: Iterable[str]) -> None:
    """A column of a policy's own with such a name would be taken for Treadle's."""
    if taken := RESERVED_COLUMNS.intersection(recorded):
        raise TreadleError(
            f"{type(policy).__name__} records a column `{min(taken)}`, a name that Treadle's stages use for one "
            "of their own. Give it another."
        )
