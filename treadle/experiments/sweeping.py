"""`treadle sweep`: an Optuna search, in a folder where processes share it and it can be taken up again."""

import json
import logging
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import optuna
from filelock import FileLock
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend
from optuna.trial import FrozenTrial, TrialState

from engine.checkpoint.run_folder import lock_run_folder
from engine.config import yaml_text
from engine.config.documents import to_yaml
from engine.errors import ConfigError
from engine.files import write_whole
from engine.notices import log
from engine.seeding import derive_seed
from treadle.experiments.configs import changed_setting
from treadle.experiments.jobs import share
from treadle.experiments.metrics import RETURN
from treadle.experiments.search_space import Range, SearchSpace
from treadle.experiments.trials import Train, open_folder
from treadle.experiments.variants import cluster_of

_SUMMARY_FILE, _BEST_FILE, _STUDY_FILE = "sweep.json", "best.yaml", "study.log"
_TRIALS_BEFORE_PRUNING = 5
_SAFE_PERCENT = 25  # of a run, in which it is never pruned


@dataclass
class _Search:
    space: SearchSpace
    folder: Path
    trials: int
    seeds: int
    prune: bool

    def work(self, train: Train) -> None:
        while trial := self._next_trial():
            self._run(trial, train)

    def study(self, sampler: Any = None) -> optuna.Study:
        optuna.logging.set_verbosity(logging.ERROR)
        path = self.folder / _STUDY_FILE
        # Optuna's own lock is a file that outlives a kill.
        storage = JournalStorage(JournalFileBackend(str(path), FileLock(f"{path}.lock")))  # type: ignore[arg-type]
        pruner = optuna.pruners.MedianPruner(_TRIALS_BEFORE_PRUNING, _SAFE_PERCENT)
        how: dict[str, Any] = {"sampler": sampler, "pruner": pruner, "direction": "maximize", "load_if_exists": True}
        return optuna.create_study(storage=storage, study_name="sweep", **how)

    def take_up(self) -> None:
        """Refuse another search's folder, and queue again the trials that were stopped."""
        study = self.study()
        first = to_yaml(self.space.configs(self.space.first(), 1)[0])
        identity = json.dumps([sorted(self.space.open.items()), self.seeds, first])
        (*space, saved), (*given, _) = json.loads(study.user_attrs.get("search", identity)), json.loads(identity)
        configs = [yaml_text.parse(text.encode(), _STUDY_FILE) for text in (saved, first)]
        if other := "ranges, choices or --seeds" if space != given else changed_setting(*configs):
            raise ConfigError(
                f"{self.folder} holds another search, which differs in {other}. Give the command as it was, or "
                "another --out."
            )
        study.set_user_attr("search", identity)
        for trial in study.get_trials(states=[TrialState.RUNNING]):
            pruned = trial.user_attrs.get("pruned")
            study.tell(trial.number, state=TrialState.PRUNED if pruned else TrialState.FAIL)
            if not pruned and "name" in trial.user_attrs:
                study.enqueue_trial(trial.params, {"name": trial.user_attrs["name"]})

    def _next_trial(self) -> optuna.Trial | None:
        with FileLock(self.folder / ".asking"):
            known = self.study().trials
            if (begun := sum(map(_counts, known))) >= self.trials:
                return None
            seed = derive_seed(self.space.configs(self.space.first(), 1)[0].seed, "sweep", len(known)) % 2**32
            trial = self.study(optuna.samplers.TPESampler(seed=seed, constant_liar=True)).ask()
            for key, among in self.space.open.items():
                if not isinstance(among, Range):
                    trial.suggest_categorical(key, among)
                elif among.whole:
                    trial.suggest_int(key, int(among.low), int(among.high), log=among.log)
                else:
                    trial.suggest_float(key, among.low, among.high, log=among.log)
            if "name" not in trial.user_attrs:
                names = {each.user_attrs.get("name") for each in known} - {None}
                trial.set_user_attr("name", f"trial-{max(len(names), begun)}")
            return trial

    def _run(self, trial: optuna.Trial, train: Train) -> None:
        name, returns = trial.user_attrs["name"], []
        try:
            configs = self.space.configs(trial.params, self.seeds)
        except ConfigError as error:  # values that are each fine, but not together
            configs = []
            trial.set_user_attr("error", str(error))
        for cfg in configs:
            pruner = _Pruner(trial, cfg.run.env_steps) if self.prune and cfg is configs[0] else None
            try:
                result = train(cfg, self.folder / name / f"seed-{cfg.seed}", pruner)
            except ConfigError as error:  # such as an algorithm that does not fit the environment
                if not trial.study.get_trials(states=[TrialState.COMPLETE]):  # the fault may be every trial's
                    trial.study.tell(trial, state=TrialState.FAIL)  # so it is neither counted nor tried again
                    raise ConfigError(f"With {_row(trial.study.trials[trial.number])['label']}: {error}") from error
                result = {"error": str(error)}
            if "error" in result:
                trial.set_user_attr("error", result["error"])
            if trial.user_attrs.keys() & {"error", "pruned"}:
                break
            returns.append(result["eval_return"])
        if len(returns) == self.seeds:
            told = trial.study.tell(trial, fmean(returns))
        else:
            told = trial.study.tell(trial, state=TrialState.FAIL if "error" in trial.user_attrs else TrialState.PRUNED)
        row = _row(told)
        outcome = f"return {row['mean_return']:.4g}" if row["state"] == "complete" else row.get("error", "pruned")
        log.info(f"{name}, {row['label']}: {outcome}")


class _Pruner:
    """Ends a run whose evaluations are below the median of the finished trials' at the same point."""

    def __init__(self, trial: optuna.Trial, env_steps: int) -> None:
        self._trial, self._env_steps, self._percent = trial, env_steps, -1

    def __call__(self, row: dict[str, float]) -> bool:
        percent = int(20 * row["env_step"] / self._env_steps) * 5
        if RETURN in row and self._percent < percent < 100:
            self._trial.report(row[RETURN], percent)
            self._percent = percent
            if self._trial.should_prune():
                self._trial.set_user_attr("pruned", True)
                return True
        return False


def sweep(
    space: SearchSpace, out: Path | None, trials: int, seeds: int, jobs: int | None, prune: bool
) -> dict[str, Any]:
    folder = open_folder(out, f"sweep-{space.configs(space.first(), 1)[0].run.name}", "sweep", _SUMMARY_FILE)
    search = _Search(space, folder, trials, seeds, prune)
    with ExitStack() as stack:
        lock_run_folder(folder, stack.callback)
        search.take_up()
        stack.callback(_summarise, search)  # so that a search that is stopped still leaves its best
        share(search.work, folder, trials, jobs, cluster_of(space.preset, space.assignments(space.first())))
    return json.loads((folder / _SUMMARY_FILE).read_bytes())


def _counts(trial: FrozenTrial) -> bool:
    """A trial that was stopped has failed with no error, and a new one stands for it."""
    return trial.state is not TrialState.WAITING and (trial.state is not TrialState.FAIL or "error" in trial.user_attrs)


def _row(trial: FrozenTrial) -> dict[str, Any]:
    shown = {key: f"{value:.4g}" if isinstance(value, float) else value for key, value in trial.params.items()}
    return {
        "name": trial.user_attrs["name"],
        "label": " ".join(f"{key}={value}" for key, value in shown.items()),
        "settings": trial.params,
        "state": "failed" if trial.state is TrialState.FAIL else trial.state.name.lower(),
        "mean_return": trial.value if trial.state is TrialState.COMPLETE else None,
        **({"error": trial.user_attrs["error"]} if "error" in trial.user_attrs else {}),
    }


def _summarise(search: _Search) -> None:
    rows = [_row(trial) for trial in search.study().trials if _counts(trial) and trial.state.is_finished()]
    rows.sort(key=lambda row: (row["mean_return"] is None, -(row["mean_return"] or 0)))
    best = None
    if rows and rows[0]["mean_return"] is not None:
        cfg = search.space.config(rows[0]["settings"])
        write_whole(best := search.folder / _BEST_FILE, to_yaml(cfg).encode())
    summary = {"trials": rows, "best_config": best and str(best), "folder": str(search.folder)}
    write_whole(search.folder / _SUMMARY_FILE, json.dumps(summary, indent=1).encode())
