"""The critic's values along fresh rows, for advantages. None is computed twice."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.data.batch import as_array
from engine.data.columns import Columns, map_columns, select
from engine.data.transfers import join_rows, opened, take_rows
from engine.errors import TreadleError
from policies.core.built import BuiltPolicy
from policies.on_policy.blocks import in_blocks, is_blocked
from policies.on_policy.prediction import head_inputs

Pass = Callable[[Columns], Columns]

_NAME = "value pass"
_ROUNDING = 1e-5


def critic_values(
    policy: BuiltPolicy, batch: Columns, continues: np.ndarray, head: str = "value"
) -> tuple[np.ndarray, np.ndarray]:
    """What the model's method `head` gives at each row's `obs`, and at its `next_obs`.

    A column of that name, recorded while acting, is used if the model still gives the same at the first row of each
    stream. That row is the oldest, so it would differ if the weights or the normaliser had changed since.
    """
    ends = _ends(continues)

    def run(rows: Columns) -> Columns:
        return in_blocks(policy, _NAME, _one_step, rows, head)

    if getattr(batch.get(head), "shape", None) == continues.shape:
        firsts = np.flatnonzero(np.append(True, as_array(batch.cut)[:-1]))
        at_firsts, at_ends = (_with_memory if policy.recurrent else _without_memory)(run, batch, firsts, ends)
        recorded = as_array(batch[head])
        if np.allclose(at_firsts, recorded[firsts], _ROUNDING, _ROUNDING):
            return _along(recorded, ends, at_ends)
    if policy.recurrent or not is_blocked(policy, _NAME):
        now, then = head_inputs(policy, batch, policy.model)
        return values_along(getattr(policy.model, head), now, then(), continues)
    value, at_ends = _without_memory(run, batch, np.arange(len(continues)), ends)
    return _along(value, ends, at_ends)


def values_along(
    value_of: Callable[[Any], Tensor], now: Any, then: Any, continues: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The same in eager torch, for any function of what each row has `now` and `then`."""
    ends = _ends(continues)
    values = as_array(_checked(value_of(map_columns(lambda rows, nexts: torch.cat([rows, nexts[ends]]), now, then))))
    return _along(values[: len(continues)], ends, values[len(continues) :])


def _ends(continues: np.ndarray) -> np.ndarray:
    """The last row is one, whatever its flags say."""
    return np.append(np.flatnonzero(~continues[:-1]), len(continues) - 1)


def _along(value: np.ndarray, ends: np.ndarray, at_ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """But at the `ends`, a row's next value is the following row's own."""
    next_value = np.concatenate([value[1:], value[-1:]])
    next_value[ends] = at_ends
    return value, next_value


def _without_memory(run: Pass, batch: Columns, rows: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The values of `obs` at the `rows`, and of `next_obs` at the `ends`."""
    values = run(Columns(obs=join_rows([_rows(batch.obs, rows), _rows(batch.next_obs, ends)]))).value
    return values[: len(rows)], values[len(rows) :]


def _with_memory(run: Pass, batch: Columns, rows: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The same. An end's `next_obs` meets the state that its `obs` leaves, from before any reset."""
    now = run(_rows(Columns(obs=batch.obs, state=batch.state_in), np.append(rows, ends)))
    then = run(Columns(obs=_rows(batch.next_obs, ends), state=select(now.state, slice(len(rows), None))))
    return now.value[: len(rows)], then.value


def _rows(columns: Any, rows: np.ndarray) -> Any:
    return take_rows(opened(columns), rows)


def _one_step(policy: BuiltPolicy, head: str, step: Columns) -> dict[str, Any]:
    model = policy.model
    if not policy.recurrent:
        return {"value": _checked(getattr(model, head)(step.obs))}
    features, state = model.remember(model.encode(step.obs), step.state)
    return {"value": _checked(getattr(model, head)(features)), "state": state}


def _checked(values: Tensor) -> Tensor:
    if values.ndim != 1:
        raise TreadleError(f"The model's value should return [batch], not {list(values.shape)}. Squeeze its last axis.")
    return values
