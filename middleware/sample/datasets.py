"""Training on recorded data."""

from collections.abc import Iterator, Mapping
from typing import Any

from engine.config.schema import setting
from engine.data.columns import Columns, row_count
from engine.data.returns import discount_of
from engine.datasets.dataset import Dataset
from engine.errors import ConfigError
from engine.notices import log
from engine.replay.buffer import ReplayBuffer
from engine.runner.context import Context
from engine.runner.declaration import Middleware
from engine.runner.roles import Role
from engine.runner.stage import stage
from engine.runner.wiring import Wiring
from middleware import flow
from middleware.collect.episodes import fold_to_episode_ends
from middleware.learn.normalizing import count_recorded, note_counted
from middleware.sample.replay import Sampler
from policies.core.contract import Policy


class _FixedReplay(ReplayBuffer):
    """Filled once, so that a row's slot is its number, and its priorities are all that a checkpoint needs."""

    def state_dict(self) -> dict[str, Any]:
        return {} if self._tree is None else {"masses": self._tree.masses.copy()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._tree is not None:
            self._tree.restore(state["masses"])


class _DatasetSampler(Sampler):
    def __init__(self, cfg: Mapping[str, Any], dataset: Dataset, policy: Any) -> None:
        learns_from = getattr(policy.cfg, "learns_from", "transitions")
        rows = Columns(dataset.rows) if learns_from == "actions" else _transitions(dataset)
        rows["discount"] = discount_of(rows.terminated, policy.cfg.discount_factor)
        count_recorded(policy, rows)
        self._last_rows = fold_to_episode_ends(rows) if learns_from == "returns" else None
        buffer_ = _FixedReplay(max(row_count(rows), setting(cfg, "policy.learn.batch_size")))
        buffer_.push(rows)
        super().__init__(cfg, buffer_)

    def __call__(self, ctx: Context) -> Iterator[None] | None:
        ctx.env_step += 1
        return super().__call__(ctx)

    def lacking(self) -> None:
        """Rows are drawn with replacement, and no more will come."""

    def draw(self, beta: float) -> Columns:
        if self._last_rows is None:
            return super().draw(beta)
        slots = self.buffer.draw(self.batch_size, self.rng)
        if self._device is None:
            rows = self.buffer.gather(slots, None, beta)
            return Columns(rows, next_obs=self.buffer.next_observations(self._last_rows[slots]))
        rows = self.buffer.locate(slots, None, beta)
        return self.buffer.take(Columns(rows, next_obs=self.buffer.locate_next(self._last_rows[slots])))

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "replay": self.buffer.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.buffer.load_state_dict(state["replay"])


def _transitions(dataset: Dataset) -> Columns:
    rows = dataset.transitions()
    if not row_count(rows):
        raise ConfigError(f"No row of the dataset {dataset.source} has a next observation. Add `next_observations`.")
    if cut_off := len(dataset) - row_count(rows):
        log.info(f"{cut_off:,} episodes are cut off with no next_observations, so each bootstraps from its last row.")
    return rows


def _wire(wiring: Wiring, arguments: Mapping[str, Any]) -> None:
    policy = arguments["policy"]
    name = type(policy).__name__
    if policy.trains_on != "dataset":
        wiring.refuse(f"serves {name}, which trains on {policy.trains_on}", 'Use one built with trains_on="dataset".')
    if getattr(getattr(policy, "hooks", None), "postprocess_fn", None):
        wiring.refuse(f"never calls {name}'s postprocess_fn", "Do that work in prepare_batch_fn or in the loss.")
    if counter := wiring.notes.get(flow.COUNTS_STEPS):
        wiring.refuse(f"counts its draws in ctx.env_step, where {counter} counts too", "Use one of them.")
    wiring.notes[flow.COUNTS_STEPS] = wiring.slot.name
    wiring.notes[flow.note_on(arguments["dataset"], flow.PUSHED)] = wiring.slot.name  # no update_loop may repeat it
    note_counted(wiring, policy)
    drawn = wiring.write("train_data")
    if setting(arguments["cfg"], "policy.nstep", 1) > 1:
        drawn.marks[flow.WINDOWS] = wiring.slot.name
    if getattr(policy.cfg, "learns_from", None) == "returns":
        drawn.marks[flow.FOLDED] = wiring.slot.name


@stage(roles=[Role.LEARNER], wire=_wire)
def dataset_sampler(cfg: Mapping[str, Any], dataset: Dataset, policy: Policy) -> Middleware:
    """Draw `ctx.train_data` from a dataset as `replay_sampler` does from replay, and count that as one `env_step`.

    It gives the policy's normaliser the statistics of the whole dataset. For a policy that `learns_from` returns,
    `reward`, `discount` and `next_obs` span the rest of each row's episode.
    """
    return _DatasetSampler(cfg, dataset, policy)
