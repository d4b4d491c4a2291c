"""A Stable-Baselines3 model as a run folder."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path

from engine import Task, checkpoint
from engine.checkpoint.run_folder import create_run_folder
from engine.config.documents import plain
from engine.config.schema import setting
from engine.errors import ConfigError
from engine.runner.state import stage_names
from engine.seeding import global_generators_put_back
from treadle.assembly.pipeline import check_wiring, use_recipe
from treadle.config.typed import Config
from treadle.importing.archive import Archive, Tensors, read_archive
from treadle.importing.arguments import Settings
from treadle.importing.continuing import going_on, saved_arguments
from treadle.importing.fitting import Inputs, fit_environment
from treadle.importing.learning import learning_settings
from treadle.importing.loading import load_model
from treadle.importing.overrides import Overrides
from treadle.importing.report import Report
from treadle.importing.saved_spaces import saved_parts
from treadle.importing.statistics import ask_for_statistics, read_statistics
from treadle.importing.structure import algorithm_of, network_settings, structure_of

# With another value for one of these, the same weights would not fit, or would mean something else.
_THE_MODELS_OWN = (
    *(f"model.{key}" for key in ("type", "encoder", "hidden_sizes", "critic_hidden_sizes", "activation", "norm")),
    *("model.memory", "model.share_encoder", "normalize.observations"),
    *("dueling", "distributional", "noisy", "twin", "critics", "bonus_head", "auto_temperature"),
)
_FIRST_WEIGHTS = ("run.init_from", "policy.model.init", "policy.model.initial_std")


def import_archive(
    source: Path, assignments: Sequence[str], out: Path | None, statistics_file: Path | None = None
) -> tuple[Path, Report]:
    """Nothing is written until the whole run is in memory. The folder is `out`, or a new one in `runs/`."""
    archive, overrides, report = read_archive(source), Overrides(assignments), Report()
    algorithm = algorithm_of(archive)
    given = saved_arguments(algorithm, archive, report)
    structure = structure_of(algorithm, archive.weights, given)
    settings = learning_settings(algorithm, given) | network_settings(structure, archive.weights, given)
    settings |= going_on(algorithm, archive, given) | {"run.name": str(settings["policy.type"])}
    for group in ("policy_kwargs", "replay_buffer_kwargs"):
        given.group(group).list_unread()
    if overrides.algorithm not in (None, algorithm, settings["policy.type"]):
        raise ConfigError(f"The model is {algorithm.upper()}'s, so take policy.type={overrides.algorithm} out.")
    statistics: Tensors = {}
    with global_generators_put_back():
        environment, inputs = _fitted(archive, overrides, report)
        settings |= environment | {"policy.normalize.observations": False, "policy.normalize.rewards": False}
        if statistics_file is None:
            ask_for_statistics(source, algorithm, archive, report)
        else:
            normalization, statistics = read_statistics(statistics_file, inputs, archive, report)
            settings |= normalization
        cfg = _config(settings, overrides)
        with Task().start(cfg) as running:
            policy = use_recipe(cfg, progress=False)
            check_wiring(cfg, running)
            load_model(policy, archive, structure, inputs, statistics, report)
            return _saved(running, cfg, out), report


def _fitted(archive: Archive, overrides: Overrides, report: Report) -> tuple[Settings, Inputs]:
    observations, actions = (
        saved_parts(name, archive.attributes(name)) for name in ("observation_space", "action_space")
    )
    if None not in actions:
        raise ConfigError("The model's action_space is a Dict, which Stable-Baselines3's own policies do not take.")
    return fit_environment(observations, actions[None], overrides, report)


def _config(settings: Settings, overrides: Overrides) -> Config:
    for key in _FIRST_WEIGHTS:
        if overrides.get(key) is not None:
            raise ConfigError(f"{key} would have no effect, since the weights are the model's. Take it out.")
    cfg = overrides.config(settings)
    usual = Overrides([f"env.id={json.dumps(overrides.env_id)}"]).config(_of_policy(settings))
    for key in (f"policy.{key}" for key in _THE_MODELS_OWN):
        if (own := setting(usual, key, None)) != setting(cfg, key, None):
            raise ConfigError(f"{key} is {plain(own)} in the model, and another would change it. Take that out.")
    return cfg


def _of_policy(settings: Settings) -> Settings:
    """Without the sizes that the user may have had to lower."""
    return {key: value for key, value in settings.items() if key.removeprefix("policy.") in ("type", *_THE_MODELS_OWN)}


def _saved(running: Task, cfg: Config, out: Path | None) -> Path:
    """As a run that has yet to take its first step."""
    state = {**running.state_dict(), "crew": None, "config": plain(cfg), "stages": stage_names(running.pipeline)}
    existed = out is not None and out.exists()
    folder = create_run_folder(out, cfg.run.name, cfg, running.defer)
    try:
        checkpoint.save(folder, 0, state)
    except BaseException as error:
        shutil.rmtree(folder, ignore_errors=True)  # it held nothing of the user's
        if existed:
            folder.mkdir(exist_ok=True)
        if isinstance(error, OSError):
            raise ConfigError(f"Cannot write in {folder}: {error.strerror}. Choose another folder.") from None
        raise
    return out or folder
