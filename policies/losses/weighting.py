"""From a loss for each row to the batch's."""

from torch import Tensor

from engine.data.columns import Columns


def weighted_mean(losses: Tensor, batch: Columns) -> Tensor:
    """With the weights that undo prioritised replay's bias, if the batch has them."""
    return (losses * batch.weight if "weight" in batch else losses).mean()
