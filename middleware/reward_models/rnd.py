"""Random network distillation (Burda 2019): a bonus for observations that a predictor has not yet learned."""

from collections.abc import Mapping
from typing import Any

from gymnasium import Space
from torch import Tensor, nn

from engine.data.batch import Batch, to_tensors
from engine.data.columns import Columns, row_count, select
from middleware.reward_models.distillation import distillation_error, distillation_networks
from middleware.reward_models.novelty import Novelty
from middleware.reward_models.settings import settings_for


class RndRewardModel(Novelty):
    """The bonus is the predictor's squared error on `next_obs`, over the running deviation of the bonus's return.

    Its settings are those of `rnd` in `cfg.reward_model`, and the defaults if that does not name it.
    """

    name = "rnd"

    def __init_subclass__(cls) -> None:
        """Subclasses were written for batches on the host, so each has to ask for the device."""
        below = cls.__mro__[: cls.__mro__.index(RndRewardModel)]
        if not any("works_on_device" in vars(each) for each in below):
            cls.works_on_device = False

    def __init__(self, cfg: Mapping[str, Any], observation_space: Space) -> None:
        super().__init__(cfg, settings_for(cfg, self.name), observation_space)

    def update(self, batch: Batch) -> dict[str, float]:
        seen = self._inputs(self.on_device(to_tensors(batch)["next_obs"]))
        loss = self._one_pass(
            row_count(seen),
            self.settings.batch_size,
            lambda rows: distillation_error(self.networks, select(seen, rows)).mean(),
        )
        return {"loss": loss}

    def make_networks(self) -> dict[str, nn.Module]:
        return distillation_networks(self._inputs, self.settings)

    def _error(self, rows: Columns) -> Tensor:
        return distillation_error(self.networks, self._inputs(rows["next_obs"]))
