"""Several reward models as one argument of `reward_estimator`."""

from collections.abc import Mapping
from typing import Any

from engine.data.batch import make_batch
from engine.data.transfers import to_device
from engine.devices import choose_device
from engine.errors import TreadleError
from engine.runner.task import task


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
                observe_recorded(model, trajectories)

    def state_dict(self) -> dict[str, Any]:
        return {name: model.state_dict() for name, model in self.models.items() if hasattr(model, "state_dict")}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, own in state.items():
            self.models[name].load_state_dict(own)


def observe_recorded(model: Any, trajectories: Any) -> None:
    """Show a model a batch from the host, on the device if it works there."""
    if getattr(model, "works_on_device", False):
        trajectories = make_batch(to_device(trajectories, choose_device(task.settings.run.device)))
    model.observe(trajectories)
