"""Several reward models as one argument of `reward_estimator`."""

from collections.abc import Mapping
from typing import Any

from engine.errors import TreadleError


class Combined:
    """The estimator weighs, trains and logs each of `models` by itself."""

    def __init__(self, models: Mapping[str, Any]) -> None:
        self.models = dict(models)
        for name, model in self.models.items():
            if hasattr(model, "state_dict") and not hasattr(model, "load_state_dict"):
                raise TreadleError(f"{name} has state_dict but no load_state_dict, so it could not resume. Add it.")

    def observe(self, trajectories: Any) -> None:
        """For data that no collector brings."""
        for model in self.models.values():
            if hasattr(model, "observe"):
                model.observe(trajectories)

    def state_dict(self) -> dict[str, Any]:
        return {name: model.state_dict() for name, model in self.models.items() if hasattr(model, "state_dict")}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, own in state.items():
            self.models[name].load_state_dict(own)
