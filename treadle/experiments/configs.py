"""The saved configs of a study's runs, which may be from several releases."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from engine.checkpoint.run_folder import CONFIG_FILE
from engine.config.documents import merge, plain, read_yaml
from engine.config.saved import Difference, differences
from engine.config.schema import EngineSettings, setting
from engine.data.columns import leaves
from engine.notices import log
from middleware.reward_models import settings as reward_models
from policies.algorithms import BUILT_IN

Flat = dict[str, object]  # settings, by dotted key

_OWN_GROUPS = {"kwargs", "stages", "recipe"}  # whose keys come from the user, and never from a later release
_MOVED_DEFAULTS = (
    Difference("policy.model.compile", False, None),
    Difference("policy.normalize.rewards", False, "auto"),
)


def settings_of(run_dirs: Sequence[Path]) -> dict[Path, Flat]:
    """Empty for a run with no config. A run that is older than one of the others' settings had its default."""
    configs = {path: read_yaml(path / CONFIG_FILE) if (path / CONFIG_FILE).is_file() else {} for path in run_dirs}
    known = {key for config in configs.values() for key in _flat(config)} - {"seed", "env.id", "run.name"}
    return {path: _as_today(config, known) if config else {} for path, config in configs.items()}


def changed_setting(saved: Mapping[str, object], now: Mapping[str, object]) -> str | None:
    """One that makes this another run. Where metrics are sent does not, nor does what a later release added."""
    new = [each.key for each in differences(now, saved) if each.is_missing and each.saved != {}]
    added = [f"{key} (is new)" for key in new if _OWN_GROUPS & {*key.split(".")}]
    changes = [
        str(each) for each in differences(saved, now) if not (each.key.startswith("log.") or each in _MOVED_DEFAULTS)
    ]
    return next(iter(changes + added), None)


def warn_of_unequal_lengths(steps: Mapping[str, Mapping[str, object]]) -> None:
    """`steps` has each method's `run.env_steps`, by environment."""
    for env, methods in steps.items():
        if len(set(methods.values())) > 1 and not any("run.env_steps=" in method for method in methods):
            listed = ", ".join(f"{count} for {method}" for method, count in methods.items())
            log.warning(
                f"On {env}, the methods differ in run.env_steps: {listed}. A fair comparison gives all the same."
            )
            return


def _as_today(config: Mapping[str, object], known: set[str]) -> Flat:
    own = _flat(config)
    flat = own | {key: value for key, value in _flat(merge(_defaults(config), config)).items() if key in known}
    if "eval.deterministic" in known - own.keys():  # so the run is of the first release, and another is not
        flat |= {each.key: each.found for each in _MOVED_DEFAULTS if own.get(each.key) is each.saved}
    return flat


def _flat(config: Mapping[str, object]) -> Flat:
    return {".".join(map(str, path)): value for path, value in leaves(config)}


def _defaults(config: Mapping[str, object]) -> dict[str, object]:
    defaults = EngineSettings().model_dump()
    if (kind := str(setting(config, "policy.type", None))) in BUILT_IN:
        defaults["policy"] = BUILT_IN[kind][1]().model_dump()
    if (kind := str(setting(config, "reward_model.type", None))) in reward_models.BUILT_IN:
        defaults["reward_model"] = reward_models.BUILT_IN[kind].model_construct().model_dump()
    return plain(defaults)
