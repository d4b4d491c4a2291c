"""A stage and a reward model, which config.yaml names. Their arguments are their settings."""

from collections import Counter

import torch

from engine import Batch, Context, Middleware, Role, replace_columns, stage


@stage(roles=[Role.LEARNER], reads=["train_data"], writes=["train_data"])
def jitter(scale: float = 0.01) -> Middleware:
    """Train on observations with Gaussian noise."""

    def add_noise(ctx: Context) -> None:
        if (batch := ctx.train_data) is not None:
            ctx.train_data = replace_columns(batch, obs=batch.obs + scale * torch.randn_like(batch.obs))

    return add_noise


class VisitCounts:
    """A bonus of 1 / sqrt(1 + visits) for the cell that a step ends in."""

    def __init__(self, cell_size: float = 0.5) -> None:
        self.cell_size = cell_size
        self.visits: Counter[str] = Counter()

    def estimate(self, batch: Batch) -> torch.Tensor:
        return torch.tensor([(1 + self.visits[cell]) ** -0.5 for cell in self._cells(batch)])

    def update(self, batch: Batch) -> None:
        self.visits.update(self._cells(batch))

    def state_dict(self) -> dict[str, int]:
        return dict(self.visits)

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.visits = Counter(state)

    def _cells(self, batch: Batch) -> list[str]:
        return [str(row) for row in (batch.next_obs / self.cell_size).floor().int().tolist()]
