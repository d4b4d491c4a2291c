"""Running a recurrent model along time: on rows in order, one stream after another, or on [B, T] sequences."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.data.columns import Columns, map_columns, merge_axes, row_count, select
from engine.data.returns import trace_continues, trace_ends
from policies.networks.layout import Layout, Pick, at_next_obs, flagged_rows, picking, where_rows


def unroll(model: Any, batch: Columns) -> tuple[Tensor, Callable[[], Tensor]]:
    """The model's features at each row's `obs`, and a function for those at its `next_obs`, with no gradient.

    A piece is a run of rows from one stream and one episode. Each starts from its first row's `state_in`, and takes
    one more step on its last `next_obs`, so that step sees the state from before any reset.
    """
    layout = Layout.of(batch)
    return _side_by_side(model, batch, layout) if layout and layout.steps else _packed(model, batch)


def _side_by_side(model: Any, batch: Columns, layout: Layout) -> tuple[Tensor, Callable[[], Tensor]]:
    """In fixed shapes: each sequence runs for all the steps, and takes the stored state wherever a piece starts."""
    count, device = len(batch.cut), batch.cut.device
    starts_sequence, starts_piece = (_after(ends) for ends in (batch.cut, trace_ends(batch)))
    starts = flagged_rows(starts_sequence, layout.sequences)
    grid = (starts + torch.arange(layout.steps, device=device).unsqueeze(1)).flatten()
    # A step past its sequence's end is not read. Past the batch's end it takes row 0, where a piece starts.
    on_grid = picking(torch.where(grid < count, grid, 0))

    def by_step(column: Tensor) -> tuple[Tensor, ...]:
        return column.split(layout.sequences)

    stored = map_columns(lambda column: by_step(on_grid(column)), batch.state_in)
    resets, state, outputs, states = by_step(on_grid(starts_piece)), select(stored, 0), [], []
    for step, encoded in enumerate(by_step(model.encode(map_columns(on_grid, batch.obs)))):
        state = map_columns(partial(where_rows, resets[step]), select(stored, step), state)
        output, state = model.remember(encoded, state)
        outputs.append(output)
        states.append(state)
    sequence = starts_sequence.cumsum(0) - 1
    place = (torch.arange(count, device=device) - starts.index_select(0, sequence)) * layout.sequences + sequence
    features = torch.cat(outputs).index_select(0, place)

    def one_step_on(pick: Pick) -> Tensor:
        state = map_columns(lambda *parts: torch.cat(parts).index_select(0, pick(place)), *states)
        return model.remember(model.encode(map_columns(pick, batch.next_obs)), state)[0]

    return features, torch.no_grad()(partial(at_next_obs, batch, features, one_step_on))


def _after(ends: Tensor) -> Tensor:
    return torch.cat([ends.new_ones(1), ends[:-1]])


def _packed(model: Any, batch: Columns) -> tuple[Tensor, Callable[[], Tensor]]:
    """With no padding, in shapes that depend on where the pieces end."""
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
    return features[place[:count]], lambda: features.detach()[place[following]]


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
            state = map_columns(partial(where_rows, sequences.valid[:, step]), model.remember(encoded, state)[1], state)
    return state


def _encoded_steps(model: Any, obs: Any) -> tuple[Tensor, ...]:
    return model.encode(merge_axes(obs)).unflatten(0, (row_count(obs), -1)).unbind(1)
