"""Telling the user that a run ended before a stage had let any training happen."""

from engine.notices import log


class HoldsTrainingBack:
    """A stage that makes training wait for enough steps or rows."""

    policy_name: str | None = None  # given by `for_policy`, since the other policies may well have been trained

    def warn_untrained(self, reason: str) -> None:
        what = "Nothing was trained" if self.policy_name is None else f"The policy {self.policy_name} was not trained"
        log.warning(f"{what}: {reason}")
