"""Telling the user that a run ended before a stage had let any training happen."""

from engine.notices import log
from engine.runner.context import Context


class HoldsTrainingBack:
    """A stage that makes training wait for enough steps or rows."""

    policy_name: str | None = None  # given by `for_policy`, since the other policies may well have been trained

    def warn_untrained(self, reason: str) -> None:
        what = "Nothing was trained" if self.policy_name is None else f"The policy {self.policy_name} was not trained"
        log.warning(f"{what}: {reason}")


class HoldsRowsBack(HoldsTrainingBack):
    """One that keeps rows until it has enough. It sets `_has_given` once it has passed any on."""

    _has_given = False

    def on_start(self, ctx: Context) -> None:
        self._has_given = ctx.train_iter > 0  # before the run was resumed
