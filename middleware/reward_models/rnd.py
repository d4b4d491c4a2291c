"""Random network distillation (Burda 2019): a bonus for observations that a predictor has not yet learned."""

from collections.abc import Mapping
from typing import Any

from gymnasium import Space
from torch import Tensor, nn

from engine.data.columns import Columns
from middleware.reward_models.distillation import distillation_error, distillation_networks
from middleware.reward_models.marks import reads, row_wise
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

    @row_wise
    @reads("next_obs")
    def compute_reward(self, rows: Columns) -> Tensor:
        return self._bonus(rows)

    @row_wise
    @reads("next_obs")
    def compute_loss(self, rows: Columns) -> Tensor:
        return self._error(rows)

    def make_networks(self) -> dict[str, nn.Module]:
        return distillation_networks(self._inputs, self.settings)

    @row_wise
    @reads("next_obs")
    def _error(self, rows: Columns) -> Tensor:
        return distillation_error(self.networks, self._inputs(rows["next_obs"]))
