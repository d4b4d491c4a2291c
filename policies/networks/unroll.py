"""Running a recurrent model along time: on rows in order, one stream after another, or on [B, T] sequences."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.data.columns import Columns, map_columns, merge_axes, row_count, select
from engine.data.returns import trace_continues


def unroll(model: Any, batch: Columns) -> tuple[Tensor, Tensor]:
    """The model's features at each row's `obs`, and with no gradient at its `next_obs`.

    A piece is a run of rows from one stream and one episode. Each starts from its first row's `state_in`, and takes
    one more step on its last `next_obs`, so that step sees the state from before any reset.
    """
    continues = trace_continues(batch)
    count = len(continues)
    lasts = np.append(np.flatnonzero(~continues[:-1]), count - 1)
    firsts = np.append(0, lasts[:-1] + 1)
    # The steps are the rows and then each piece's extra one. `following` leads from a row to the step after it.
    obs = map_columns(lambda now, then: torch.cat([now, then[lasts]]), batch.obs, batch.next_obs)
    following = np.arange(1, count + 1)
    following[lasts] = count + np.arange(len(lasts))

    # With the longest pieces first, those still running are a prefix, so nothing is padded.
    starts = firsts[np.argsort(firsts - lasts, kind="stable")]
    steps_by_time = [starts]
    while len(rows := steps_by_time[-1][steps_by_time[-1] < count]):
        steps_by_time.append(following[rows])
    order = np.concatenate(steps_by_time)

    state, outputs = select(batch.state_in, starts), []
    running = len(starts)
    for encoded in model.encode(select(obs, order)).split([len(steps) for steps in steps_by_time]):
        if len(encoded) < running:
            running = len(encoded)
            state = select(state, slice(running))
        output, state = model.remember(encoded, state)
        outputs.append(output)
    features, place = torch.cat(outputs), np.argsort(order)
    return features[place[:count]], features.detach()[place[following]]


def unroll_sequences(model: Any, obs: Any, state: Any) -> Tensor:
    """The model's outputs at [B, T] observations, starting from `state`."""
    features = []
    for encoded in _encoded_steps(model, obs):
        output, state = model.remember(encoded, state)
        features.append(output)
    return model(merge_axes(torch.stack(features, 1))).unflatten(0, (-1, len(features)))


@torch.no_grad()
def burn_in(model: Any, sequences: Columns, steps: int) -> Any:
    """The state after each sequence's first rows, from the one stored with its first. Padding leaves it as it is."""
    state = select(sequences.state_in, np.s_[:, 0])
    if steps:
        for step, encoded in enumerate(_encoded_steps(model, select(sequences.obs, np.s_[:, :steps]))):
            state = map_columns(partial(_where, sequences.valid[:, step]), model.remember(encoded, state)[1], state)
    return state


def _encoded_steps(model: Any, obs: Any) -> tuple[Tensor, ...]:
    return model.encode(merge_axes(obs)).unflatten(0, (row_count(obs), -1)).unbind(1)


def _where(rows: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    return torch.where(rows.reshape(-1, *[1] * (chosen.ndim - 1)), chosen, other)
