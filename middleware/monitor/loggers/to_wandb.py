"""The logger `wandb`: Weights & Biases."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from engine.extras import import_extra
from middleware.monitor.loggers.naming import remote_name


class WandbLogger:
    """What is left at None follows W&B's own settings, such as WANDB_PROJECT and WANDB_MODE."""

    def __init__(
        self,
        project: str | None = None,
        entity: str | None = None,
        name: str | None = None,
        group: str | None = None,
        tags: list[str] | None = None,
        mode: Literal["online", "offline"] | None = None,
    ) -> None:
        self._wandb = import_extra("wandb", "log.to=wandb", "wandb")
        self._name, self._options = name, {"project": project, "entity": entity, "group": group, "tags": tags}
        self._mode = mode
        self._id: str | None = None

    def start(self, cfg: Mapping[str, object], run_dir: Path) -> None:
        # W&B reads a settings file in its folder, so that must not be the run's, which may be a stranger's.
        self._run = self._wandb.init(
            **self._options,
            name=self._name or remote_name(run_dir),
            mode=self._mode,
            config=cfg,
            allow_val_change=True,
            id=self._id,
            resume=None if self._id is None else "allow",
            reinit="create_new",  # which leaves alone any run that the user's script has open
            settings=self._wandb.Settings(console="off"),  # or it would take the terminal from the progress bar
        )
        self._id = self._run.id
        # W&B drops a row whose own `step` is not the highest yet, as those after a resume may not be.
        self._run.define_metric("*", step_metric="env_step")

    def log(self, row: dict[str, float]) -> None:
        self._run.log(row)

    def close(self, finished: bool) -> None:
        self._run.finish(exit_code=0 if finished else 1)

    def state_dict(self) -> dict[str, str | None]:
        return {"id": self._id}

    def load_state_dict(self, state: Mapping[str, str | None]) -> None:
        self._id = state["id"]
