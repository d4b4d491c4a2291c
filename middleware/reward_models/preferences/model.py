"""A reward from preferences (Christiano 2017), with the exploration and the queries of PEBBLE (Lee 2021)."""

from collections import deque
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from engine.config.schema import EngineSettings
from engine.data.batch import Batch, to_arrays
from engine.data.columns import Columns, concatenate, row_count
from engine.data.transfers import copied, opened, to_host
from engine.envs.make import Envs
from engine.errors import ConfigError, TreadleError
from engine.notices import log
from engine.runner.task import task
from middleware.reward_models.inputs import InputNetwork, RowInputs
from middleware.reward_models.learned import LearnedRewardModel
from middleware.reward_models.marks import row_wise, takes_columns
from middleware.reward_models.preferences.exploration import StateEntropy
from middleware.reward_models.preferences.labels import FOLDER, Labels
from middleware.reward_models.preferences.schedule import Rounds
from middleware.reward_models.preferences.segments import COLUMNS, Segment, SegmentCutter, fingerprint
from middleware.reward_models.preferences.teachers import ANSWERS, Browser, make_teacher
from middleware.reward_models.rankings import ensemble_losses, ensemble_rewards, make_ensemble, pairs_of
from middleware.reward_models.settings import PreferenceSettings, settings_for
from middleware.reward_models.streams import flags_of, rows_at
from policies.core.contract import Policy

if TYPE_CHECKING:
    from middleware.reward_models.preferences.person import Person


class BoundedNetwork(InputNetwork):
    def forward(self, features: Any) -> Tensor:
        return super().forward(features).tanh()


def most_disputed(returns: np.ndarray, pairs: np.ndarray, count: int) -> np.ndarray:
    """Those of the [pairs, 2] on whose outcome the networks differ most. `returns` is [segments, networks]."""
    chances = (1 + np.tanh((returns[pairs[:, 1]] - returns[pairs[:, 0]]) / 2)) / 2  # a sigmoid
    return pairs[np.argsort(-chances.std(1), kind="stable")[:count]]


class PreferenceRewardModel(LearnedRewardModel):
    """Until a label prefers one segment to another, it pays for exploring."""

    name = "preferences"
    replaces_reward = True
    _prepares_when_frozen = False  # it would open the labels, and the page

    def __init__(self, cfg: Mapping[str, Any], envs: Envs, policy: Policy | None = None) -> None:
        self.settings: PreferenceSettings = settings_for(cfg, self.name)
        settings, spaces = self.settings, (envs.observation_space, envs.action_space)
        super().__init__(cfg, settings.learning_rate)
        self._inputs = RowInputs(spaces[0], self.device, spaces[1] if settings.actions else None)
        self._explorer = StateEntropy(spaces[0], self.device, self._seed)
        self._labels, self._earlier = Labels(*spaces), Labels(*spaces)  # this run's, and those of `labels_from`
        self._cutter = SegmentCutter(settings.segment_length)
        self._recent: deque[Segment] = deque(maxlen=settings.recent_segments)
        self._teacher = make_teacher(settings.teacher, f"{settings._path}.teacher", self.rng)
        self._person: Person | None = None
        if isinstance(self._teacher, Browser):
            from middleware.reward_models.preferences import person  # which imports the web server

            self._person = person.Person(cfg, envs, policy, settings, self._teacher.port)
        self._has_own_folder = isinstance(envs, Envs)  # several agents' models would share one
        self._env_steps = EngineSettings.of(cfg).run.env_steps
        self._rounds = Rounds.planned(settings, self._env_steps)
        self._steps = self._held = 0  # of the run, and of those rounds
        self._seen: Mapping[int, str] | None = None  # the answers at the last fit
        self._stats: dict[str, float] = {}  # of the last fit

    @property
    def audited(self) -> bool:  # type: ignore[override]
        return bool(self._stats)

    def make_networks(self) -> dict[str, nn.Module]:
        return make_ensemble(self._inputs, self.settings.hidden_sizes, self.settings.ensemble_size, BoundedNetwork)

    @row_wise
    def compute_reward(self, rows: Columns) -> Tensor:
        return ensemble_rewards(self.networks, self._inputs.of(rows)).mean(1)

    def compute_loss(self, rows: Columns) -> Tensor:
        return ensemble_losses(self.networks, rows, self.settings.output_penalty)

    @takes_columns
    def estimate(self, batch: Batch) -> Tensor:
        return super().estimate(batch) if self._stats else self._explorer.estimate(opened(batch))

    @takes_columns
    def update(self, batch: Batch) -> Mapping[str, Any]:
        """The reward itself learns as labels come, in `observe`."""
        return {**self._stats, "labels": len(self._labels.answers)}

    def prepare(self) -> None:
        if task.run_dir is not None and self._has_own_folder:
            self._labels.open(task.run_dir / FOLDER, task.coordinator.leads, takes_later=self._person is not None)
        if not self._earlier.pairs:  # a checkpoint has them
            self._read_earlier_labels()
        if (asked := self._rounds.pairs_after(self._rounds.due_by(self._env_steps))) < self.settings.labels:
            log.warning(
                f"The run will end after {asked} of {self._key('labels')}={self.settings.labels}. "
                "Lower exploration_steps or round_steps there, or raise run.env_steps."
            )
        if self._person is not None:
            self._person.open_page(self._labels, lambda: self._stats.get("accuracy"))

    def after_run(self) -> None:
        if not self._stats:
            log.warning(
                f"No reward was learned from {len(self._labels.answers)} answers, so the agent was paid only for "
                "exploring. That takes two answers which are not skips, and one that prefers a segment. If the true "
                f"reward is sparse, raise {self._key('exploration_steps')} or segment_length."
            )
        elif (asked := len(self._labels.pairs)) < self._rounds.pairs_after(self._held):
            log.warning(f"Only {asked} distinct pairs could be made. Raise {self._key('recent_segments')}.")
        if self._person is not None:
            self._person.warn_of_unanswered()

    @takes_columns
    def observe(self, trajectories: Batch) -> None:
        fragment = opened(trajectories)
        is_cut = self._person is None and len(self._labels.pairs) < self.settings.labels
        rows = to_host(Columns(flags_of(fragment), **{name: fragment[name] for name in COLUMNS if is_cut}))
        self._steps += int(rows.valid.sum())
        if not self._stats and rows.valid.any():
            self._explorer.visit(rows_at(Columns(next_obs=fragment.next_obs), rows.valid.nonzero(), rows.valid.shape))
        if is_cut:
            self._recent += map(Segment, self._cutter.cut(rows))
        if self._person is not None:
            self._person.progress.env_step = self._steps
        self._fit()
        if (rounds := self._rounds.due_by(self._steps)) > self._held:
            self._hold_round(rounds)

    def saved_parts(self) -> dict[str, Any]:
        parts = {"labels": self._labels, "earlier": self._earlier, "cutter": self._cutter}
        return {**super().saved_parts(), "inputs": self._inputs.moments, "visited": self._explorer.visited, **parts}

    def state_dict(self) -> dict[str, Any]:
        recent = [segment.rows for segment in self._recent if segment.clip is None]
        progress: dict[str, object] = {"steps": self._steps, "rounds": self._rounds._asdict(), "held": self._held}
        progress |= {"seen": self._seen, "stats": dict(self._stats)}
        return {**super().state_dict(), "recent": recent, **progress}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._steps, self._seen, self._stats = state["steps"], state["seen"], dict(state["stats"])
        self._rounds, self._held = Rounds(**state["rounds"]), state["held"]
        if not self._rounds.follows(self.settings):
            self._rounds = Rounds.planned(self.settings, self._env_steps, self._steps, len(self._labels.pairs))
            self._held = 0
        self._recent.clear()
        self._recent += [Segment(to_arrays(rows)) for rows in state["recent"]]

    def _has_learned(self) -> bool:
        return bool(self._stats)

    def _hold_round(self, rounds: int) -> None:
        """A round that cannot be held yet is tried again with the next steps."""
        settings, labels, person = self.settings, self._labels, self._person
        if person is not None:
            earlier = min(self._rounds.pairs_after(rounds - 1), len(labels.pairs))
            in_hand = 0 if earlier >= settings.labels else settings.round_labels // 3  # for while the next are filmed
            person.wait_for(earlier - in_hand, self._fit)
        count = self._rounds.pairs_after(rounds) - len(labels.pairs)
        if person is not None and count > 0:
            self._recent += person.film_segments(min(2 * count, settings.recent_segments), self.rng)
        if (task.stopping and person is not None) or (count > 0 and len(self._recent) < 2):
            return
        for left, right in self._queries(count) if count > 0 else ():
            number = labels.add(left, right)
            if not isinstance(self._teacher, Browser):
                labels.answer(number, self._checked(self._teacher(copied(left.rows), copied(right.rows))))
        self._held = rounds
        self._fit()
        if person is not None:
            person.show_latest()
        if len(labels.pairs) >= settings.labels:
            self._cutter = SegmentCutter(settings.segment_length)
            self._recent.clear()

    def _queries(self, count: int) -> list[tuple[Segment, Segment]]:
        """New pairs: at random at first, and then by disagreement. Which one is on the left is always by chance."""
        distinct, asked = {fingerprint(each.rows): each for each in self._recent}, self._labels.fingerprints()
        names, segments = list(distinct), list(distinct.values())
        every = self.rng.permuted(self.rng.permutation(np.stack(np.triu_indices(len(names), 1), axis=1)), axis=1)
        new = (pair for pair in every if {names[pair[0]], names[pair[1]]} not in asked)
        drawn = np.array(list(islice(new, count * self.settings.candidates)))
        if self._stats and len(drawn):
            drawn = most_disputed(self._returns([segment.rows for segment in segments]), drawn, count)
        return [(segments[left], segments[right]) for left, right in drawn[:count]]

    def _fit(self) -> None:
        """Learn if the answers have changed. Each label is kept from one network, which is then tested on it."""
        answers, seen = self._labels.answers, self._seen
        if answers == seen:
            return
        self._seen = answers
        labels = [*self._earlier.comparisons(self._earlier.answers), *self._labels.comparisons(answers)]
        preference = np.array([label.preference for label in labels])
        kept_from = np.array([label.number for label in labels], int) % self.settings.ensemble_size
        if len(set(kept_from)) < 2 or (preference == 0.5).all():
            self._stats = {}
            return
        segments = [segment for label in labels for segment in label.pair]
        changed = len(dict(answers.items() ^ (seen or {}).items())) if self._stats else len(labels)
        stats = self._train(segments, preference, kept_from, self.settings.updates * changed)
        left, right = self._returns(segments).reshape(len(labels), 2, -1)[np.arange(len(labels)), :, kept_from].T
        self._stats = {**stats, "accuracy": float(((right > left) == preference)[preference != 0.5].mean())}

    def _train(
        self, segments: Sequence[Columns], preference: np.ndarray, kept_from: np.ndarray, updates: int
    ) -> dict[str, float]:
        self._inputs.count_rows(rows := concatenate(segments))
        features, sizes = self._inputs.of(rows), np.array([row_count(segment) for segment in segments])
        starts, lengths = (each.reshape(-1, 2).T for each in (np.cumsum(sizes) - sizes, sizes))
        steps = max(sizes.max(), self.settings.segment_length)

        def batch_for(network: int) -> Columns:
            drawn = self.rng.choice(np.flatnonzero(kept_from != network), self.settings.batch_size)
            return pairs_of(features, starts[:, drawn], lengths[:, drawn], preference[drawn], steps)

        for _ in range(updates):
            stats = self.learn_on_batch({name: batch_for(index) for index, name in enumerate(self.networks)})
        return stats

    @torch.no_grad()
    def _returns(self, segments: Sequence[Columns]) -> np.ndarray:
        """[segments, networks]."""
        rewards = to_host(ensemble_rewards(self.networks, self._inputs.of(concatenate(segments))))
        return np.add.reduceat(rewards, np.cumsum([0, *map(row_count, segments[:-1])]))

    def _read_earlier_labels(self) -> None:
        key, earlier, known = self._key("labels_from"), self._earlier, set[frozenset[bytes]]()
        for place in map(Path, self.settings.labels_from):
            folder = place / FOLDER if (place / FOLDER).is_dir() else place
            answered = [(pair, answer) for _, pair, answer in earlier.stored_in(folder) if answer]
            if not answered:
                raise ConfigError(f"{key}: {place} holds no labels. Give a run that asked for some.")
            for pair, answer in answered:
                if (name := frozenset(map(fingerprint, pair))) not in known:
                    known.add(name)
                    earlier.answer(earlier.add(Segment(pair[0]), Segment(pair[1])), answer)
        if not self.settings.labels and not {"left", "right"} & {*earlier.answers.values()}:
            raise ConfigError(f"{key}: no label there prefers one segment to another. Raise {self._key('labels')}.")

    def _checked(self, answer: object) -> str:
        if not isinstance(answer, str) or answer not in ANSWERS:
            raise TreadleError(
                f"The teacher {self.settings.teacher.type} should return one of {', '.join(map(repr, ANSWERS))} "
                f"(got {answer!r})."
            )
        return str(answer)

    def _key(self, name: str) -> str:
        return f"{self.settings._path}.{name}"
