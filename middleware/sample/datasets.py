"""Training on recorded data."""

from collections.abc import Iterator, Mapping
from typing import Any, cast

from engine.config.schema import setting
from engine.data.columns import Columns, row_count
from engine.data.returns import discount_of, fold_to_episode_ends
from engine.datasets.dataset import Dataset
from engine.errors import ConfigError
from engine.notices import log
from engine.replay.buffer import ReplayBuffer
from engine.runner import rules
from engine.runner.context import Context
from engine.runner.declaration import Middleware
from engine.runner.marks import Mark
from engine.runner.roles import Role
from engine.runner.stage import stage
from engine.runner.wiring import Wiring
from middleware.learn.normalizing import count_recorded, note_counted
from middleware.sample.replay import Sampler
from policies.core.built import BuiltPolicy
from policies.core.contract import Policy


class _FixedReplay(ReplayBuffer):
    """Filled once, so that a row's slot is its number, and its priorities are all that a checkpoint needs."""

    def state_dict(self) -> dict[str, Any]:
        return {} if self._tree is None else {"masses": self._tree.masses.copy()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._tree is not None:
            self._tree.restore(state["masses"])


class _DatasetSampler(Sampler):
    def __init__(self, cfg: Mapping[str, Any], dataset: Dataset, policy: BuiltPolicy) -> None:
        learns_from = getattr(policy.cfg, "learns_from", "transitions")
        needs_next_obs = learns_from != "actions"
        rows = recorded_transitions(dataset, policy) if needs_next_obs else _for_policy(dataset.rows, policy)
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
        if self.device is None:
            rows = self.buffer.gather(slots, None, beta)
            return Columns(rows, next_obs=self.buffer.next_observations(self._last_rows[slots]))
        rows = self.buffer.locate(slots, None, beta)
        return self.buffer.take(Columns(rows, next_obs=self.buffer.locate_next(self._last_rows[slots])))

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "replay": self.buffer.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.buffer.load_state_dict(state["replay"])


def recorded_transitions(dataset: Dataset, policy: BuiltPolicy) -> Columns:
    """A dataset's transitions as replay takes them, with the policy's `discount`.

    Call it once, since it adds them to the statistics of the policy's normaliser.
    """
    rows = dataset.transitions()
    if not row_count(rows):
        raise ConfigError(f"No row of the dataset {dataset.source} has a next observation. Add `next_observations`.")
    if cut_off := len(dataset) - row_count(rows):
        log.info(f"{cut_off:,} episodes are cut off with no next_observations, so each bootstraps from its last row.")
    return _for_policy(rows, policy)


def _for_policy(rows: Columns, policy: BuiltPolicy) -> Columns:
    rows = Columns(rows, discount=discount_of(rows.terminated, policy.cfg.discount_factor))
    count_recorded(policy, rows)
    return rows


def _wire(wiring: Wiring, arguments: Mapping[str, Any]) -> None:
    policy = arguments["policy"]
    name = type(policy).__name__
    if policy.trains_on != "dataset":
        wiring.refuse(f"serves {name}, which trains on {policy.trains_on}", 'Use one built with trains_on="dataset".')
    if policy.postprocesses:
        wiring.refuse(f"never calls {name}'s postprocess_fn", "Do that work in prepare_batch_fn or in the loss.")
    wiring.notes[Mark.COLLECTED] = wiring.slot.name  # it counts its draws in ctx.env_step
    wiring.notes[rules.note_on(arguments["dataset"], Mark.STORED)] = wiring.slot.name  # no update_loop may repeat it
    note_counted(wiring, policy)
    drawn = wiring.write("train_data")
    if setting(arguments["cfg"], "policy.nstep", 1) > 1:
        drawn.marks[Mark.WINDOWS] = wiring.slot.name
    if getattr(policy.cfg, "learns_from", None) == "returns":
        drawn.marks[Mark.FOLDED] = wiring.slot.name


@stage(
    roles=[Role.LEARNER],
    writes=["train_data"],
    forbids={Mark.COLLECTED: "Both would count in ctx.env_step, so use one of them."},
    wire=_wire,
)
def dataset_sampler(cfg: Mapping[str, Any], dataset: Dataset, policy: Policy) -> Middleware:
    """Draw `ctx.train_data` from a dataset as `replay_sampler` does from replay, and count that as one `env_step`.

    It gives the policy's normaliser the statistics of the whole dataset. For a policy that `learns_from` returns,
    `reward`, `discount` and `next_obs` span the rest of each row's episode.
    """
    return _DatasetSampler(cfg, dataset, cast(BuiltPolicy, policy))
