"""From a preset or file, and overrides, to a whole checked config."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from os import PathLike
from pathlib import Path
from typing import Any, cast

from engine.checkpoint.run_folder import CONFIG_FILE, config_file, locate, saved_config
from engine.config import documents, imports
from engine.config.agent_settings import AgentSettings
from engine.config.bundles import IF_TRUSTED, Bundle
from engine.config.changes import as_when_saved
from engine.config.data_settings import DataSettings
from engine.config.parts import Part
from engine.config.schema import EngineSettings, ReplaySettings, group, setting
from engine.config.sizes import check_sizes
from engine.config.suggestions import fields_of, no_such_setting
from engine.config.trust import TrustPolicy
from engine.errors import ConfigError, did_you_mean
from middleware.monitor.loggers.consent import was_chosen
from middleware.monitor.settings import LogSettings, checked_log
from middleware.reward_models import settings as reward_models
from policies.algorithms import BUILT_IN
from policies.core.settings import PolicySettings, is_schedule
from treadle.config.agents import checked_with_agents, has_agents
from treadle.config.algorithms import settings_of
from treadle.config.enhancers import ENHANCERS, enhancer_groups
from treadle.config.layers import PARTS, layered, refuse_idle_removals, with_parts_merged
from treadle.config.offline import offline_groups
from treadle.config.presets import PRESETS, installed_preset, presets
from treadle.config.stages import checked_parts, reads_data
from treadle.config.typed import Config

_EXTENDS, _MOST_FILES = "extends", 16
# From Python, each of these groups may be given the thing itself in place of settings.
_NAMING_KEYS = {"env": "id", "data": "source", "policy": "type", "reward_model": "type"}


class UnusedDataError(ConfigError):
    """Nothing in the config reads `data.source`."""


def load_config(preset: str | PathLike[str], *assignments: str, **overrides: Any) -> Config:
    """The config of a preset or YAML file, with every default filled in.

    Change it with texts as on the command line (`"policy.nstep=3"`), or with keywords (`seed=1`,
    `policy={"nstep": 3}`). `env=`, `policy=` and `reward_model=` also take a name, or your own function or class,
    and so do `recipe=` and each of `stages=`.
    """
    path = _locate(preset, Path())
    name = path.stem if preset in presets() or Path(preset).expanduser() == path else str(preset)
    return _resolved(
        _files(path, documents.read_yaml(path), beside=not _is_of_a_run(path)), name, assignments, overrides
    )


def changed(cfg: Config, changes: Mapping[str, Any]) -> Config:
    """Another whole config, checked anew."""
    return _resolved([_groups_copied(cfg)], cfg.run.name, (), changes)


def _groups_copied(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: _groups_copied(group[key]) if isinstance(group[key], Mapping) else group[key] for key in group}


def _resolved(
    files: Sequence[Mapping[str, Any]], name: str, assignments: Sequence[str], overrides: Mapping[str, Any]
) -> Config:
    settings: dict[str, Any] = {"run": {"name": name}}
    for changes in files:
        if settings.get("stages"):  # in the first file that has any, null only turns one off
            refuse_idle_removals(settings, changes)
        settings = layered(settings, changes)
    texts: dict[str, Any] = {}
    for assignment in assignments:
        changes = _named(documents.parse_overrides([assignment]))
        if assignment.lstrip().startswith(PARTS):  # one at a time, since a name alone starts that part afresh
            refuse_idle_removals(settings, changes)
            settings = layered(settings, changes)
        else:
            texts = with_parts_merged(texts, changes)
    settings = layered(settings, texts)
    keywords = _named(documents.expand(_named(dict(overrides))))
    refuse_idle_removals(settings, keywords)
    settings = layered(settings, keywords)
    checked = _checked(_named(settings))
    documents.check_readable(checked)
    check_sizes(checked)
    return cast(Config, documents.to_easydict(checked))


@contextmanager
def config_to_train(
    preset: str | PathLike[str] | None,
    assignments: Sequence[str],
    overrides: Mapping[str, Any],
    resume: str | PathLike[str] | None,
    trust: bool,
) -> Iterator[Config]:
    """The config of a new run, or of one that is resumed. The `with` must last as long as the run."""
    if resume is None:
        if preset is None or (trust and not _is_of_a_run(preset)):
            raise ConfigError("Give a preset or a file to train, or --resume DIR. --trust goes with the second.")
        with repeating(preset, trust):
            cfg = load_config(preset, *assignments, **overrides)
            check_has_data(cfg)
            yield cfg
        return
    if preset is not None and "=" not in str(preset):
        raise ConfigError(f"A resumed run has its own config, so take '{preset}' out. key=value changes a setting.")
    assignments = [*([] if preset is None else [str(preset)]), *assignments]
    run_dir = locate(resume)[0]
    trust_policy = TrustPolicy(run_dir.resolve(), trust)
    with trust_policy.active():
        path, saved = config_file(run_dir), saved_config(run_dir)
        given = documents.merge(documents.parse_overrides(assignments), documents.expand(overrides))
        files = _files(path, saved)
        files += [] if trust else _without_strange_loggers(files, given, run_dir)
        cfg = _resolved(files, path.stem, [*as_when_saved(saved), *assignments], overrides)
        _refuse_other_pipeline(saved, cfg)
        if setting(given, "run.cluster", None) is None:
            trust_policy.before_connecting(cfg.run.cluster)
        yield cfg


def _without_strange_loggers(
    files: Sequence[Mapping[str, Any]], given: Mapping[str, Any], run_dir: Path
) -> list[dict[str, Any]]:
    """A layer that clears a saved `log.to` which this user did not choose, so that none of its settings is left."""
    saved = [loggers for each in files if (loggers := setting(each, "log.to", None))]
    if all(was_chosen(run_dir, loggers) for loggers in saved):
        return []
    if setting(given, "log.to", ...) is ...:
        raise ConfigError(
            f"The run's config has log.to={saved[-1]}, which would send its metrics elsewhere. "
            f"Give a log.to of your own, or log.to=null. {IF_TRUSTED}"
        )
    return [{"log": {"to": None}}]


def _refuse_other_pipeline(saved: Mapping[str, Any], cfg: Config) -> None:
    """The checkpoint holds what both have against each other."""
    before, now = (
        {*(f"stages.{name}" for name in each.get("stages") or ()), *["recipe"] * bool(each.get("recipe"))}
        for each in (saved, cfg)
    )
    if key := min(before ^ now, default=None):
        change = "added" if key in now else "taken out"
        raise ConfigError(
            f"{key} cannot be {change} once a run has begun. Start a new one, with run.init_from to keep the weights."
        )


def repeating(preset: str | PathLike[str], trust: bool) -> AbstractContextManager[None]:
    """Around the use of a preset or file. If it is a run's own config, the code that came with that run stays shut."""
    if trust or not _is_of_a_run(preset):
        return nullcontext()
    return Bundle(_locate(preset, Path())).closed()


def _is_of_a_run(preset: str | PathLike[str]) -> bool:
    path = _locate(preset, Path())
    return path.name == CONFIG_FILE and path.with_name("checkpoints").is_dir()


def is_offline(cfg: Mapping[str, Any]) -> bool:
    return "data" in cfg and "collect" not in cfg["policy"]


def check_has_data(cfg: Config) -> None:
    """For a config that is about to be trained. One that is only looked at needs none."""
    if "data" in cfg and cfg.data.source is None:
        raise ConfigError(
            f"{_data_reader(cfg)} learns from recorded data. Set data.source to a"
            " Minari dataset's id or folder, or to an .npz or HDF5 file. `treadle collect` makes one from a run."
        )


def _data_reader(cfg: Config) -> str:
    if is_offline(cfg):
        return str(cfg.policy.type)
    return "The stage or recipe that names `dataset`" if reads_data(cfg, has_source=False) else "The reward model"


def _locate(preset: str | PathLike[str], folder: Path) -> Path:
    known = list(built_in := presets())
    if isinstance(preset, str) and preset in built_in:
        return built_in[preset]
    if os.path.isfile(path := folder / os.path.expanduser(preset)):  # noqa: PTH111, PTH113 (Path's raise on odd names)
        return path
    if preset in (installed := PRESETS.installed()):
        return installed_preset(str(preset))
    if os.path.isfile(f"{path}.yaml"):  # noqa: PTH113
        raise ConfigError(f"There is no preset or file '{path}'. Did you mean '{path}.yaml'?")
    known = [*known, *installed]
    raise ConfigError(
        f"There is no preset or file '{path}'.{did_you_mean(str(preset), known)} The presets are {', '.join(known)}."
    )


def _files(path: Path, settings: Mapping[str, Any], beside: bool = False) -> list[dict[str, Any]]:
    """The settings of a file and of those that it extends, the furthest first. Each may name modules `beside` it."""
    chain, layers = [path], [dict(settings)]
    while (base := layers[-1].pop(_EXTENDS, None)) is not None:
        if not isinstance(base, str):
            raise ConfigError(f"In {chain[-1]}: extends should name one preset or file (got {base!r}).")
        try:
            chain.append(_locate(base, chain[-1].parent))
        except ConfigError as error:
            raise ConfigError(f"In {chain[-1]}: extends: {error}") from None
        if any(chain[-1].samefile(earlier) for earlier in chain[:-1]):
            raise ConfigError(f"extends goes in a circle: {' -> '.join(map(str, chain))}. Take one of them out.")
        if len(chain) > _MOST_FILES:
            raise ConfigError(f"{path} extends a chain of over {_MOST_FILES} files, the limit for a config.")
        layers.append(documents.read_yaml(chain[-1]))
    for file, layer in zip(chain, layers, strict=True):
        if beside and not _is_of_a_run(file):
            imports.search_beside(file, documents.texts_in(layer))
    return [_named(layer) for layer in reversed(layers)]


def _named(settings: dict[str, Any]) -> dict[str, Any]:
    """Spell `env=X` as `env.id=X`, and record an object there by name."""
    for name, key in _NAMING_KEYS.items():
        if name not in settings or (name == "data" and settings[name] is None):
            continue
        given = dict(settings[name]) if isinstance(settings[name], Mapping) else {key: settings[name]}
        if key in given:
            given[key] = _name_of(given[key], key)
        settings[name] = reward_models.by_name(given) if name == "reward_model" else given
    return settings


def _name_of(thing: Any, key: str) -> Any:
    if callable(thing) or hasattr(thing, "estimate"):
        return imports.name_of(thing)
    if hasattr(thing, "step"):
        raise ConfigError("Training and evaluation need environments of their own. Pass env=lambda: make_it().")
    if isinstance(thing, list | tuple):
        return [_name_of(each, key) for each in thing]
    return {**thing, key: _name_of(thing[key], key)} if isinstance(thing, Mapping) and key in thing else thing


def _checked(settings: Mapping[str, Any]) -> dict[str, Any]:
    _check_names(settings)
    if has_agents(settings):
        checked = checked_with_agents(settings, _checked_for_one, lambda each: settings_of(each)[1])
        return {**checked, "agents": in_steps(checked["agents"], checked["run"]["env_steps"])}
    if settings.get("agents") is not None:
        raise ConfigError("agents is for an environment with several. Set env.type=pettingzoo, or agents=null.")
    return _checked_for_one(settings)


def _checked_for_one(settings: Mapping[str, Any]) -> dict[str, Any]:
    engine = EngineSettings.of(settings)
    own = {name: in_steps(value, engine.run.env_steps) for name, value in settings.items() if name != "env"}
    own |= {name: _schedules_in_steps(own[name], engine.run.env_steps) for name in ("recipe", "stages") if name in own}
    kind, (policy_settings, trains_on) = setting(own, "policy.type", None), settings_of(own)
    groups: dict[str, Any] = {"policy": group(own, "policy", policy_settings)}
    if policy_settings.needs_agents and not has_agents(settings):
        raise ConfigError(f"{kind} needs several agents. Set env.type=pettingzoo, and env.id to such an environment.")
    reward_models.check_suits(own, kind, trains_on)
    enhancers, parts = enhancer_groups(own, trains_on), checked_parts(own)
    groups |= enhancers
    if (
        any(model.needs_data for model in reward_models.models_in(own).values())
        or any(each.reads_data for each in enhancers.values())
        or reads_data(parts, has_source=setting(own, "data.source", None) is not None)
    ):
        groups["data"] = group(own, "data", DataSettings)
    elif trains_on != "dataset" and own.get("data") is not None:
        offline = ", ".join(name for name, (_, each) in BUILT_IN.items() if each.trains_on == "dataset")
        raise UnusedDataError(
            f"data.source would have no effect: {kind} collects its own data. Use one of {offline}, a reward "
            "model that learns from demonstrations, such as gail, or a stage that names `dataset`."
        )
    if trains_on != "dataset" and engine.env.id is None:
        raise ConfigError(f"env.id is null, but {kind} collects its data in an environment. Name one.")
    if trains_on == "dataset":
        engine.env.id = setting(settings, "env.id", None)
        groups |= offline_groups(own, engine, getattr(policy_settings, "learns_from", "transitions"))
    elif trains_on == "replay":
        groups |= {"replay": group(own, "replay", ReplaySettings), "her": groups.pop("her", None)}
    elif own.get("replay") is not None:
        raise ConfigError(f"replay: {kind} trains on fresh data and has no replay. Unset it, or use dqn.")
    dumped = {name: None if each is None else documents.plain(each.model_dump()) for name, each in groups.items()}
    dumped["reward_model"] = documents.plain(reward_models.resolved_group(own))
    dumped = _with_shares({**dumped, **documents.plain(parts)}, own)
    checked = {**engine.model_dump(), "log": documents.plain(checked_log(settings)), **dumped}
    checked["env"].update(kwargs=engine.env.kwargs, wrappers=[dict(each) for each in engine.env.wrappers])  # as given
    kwargs, wrappers = engine.eval.env.kwargs, engine.eval.env.wrappers
    checked["eval"]["env"].update(kwargs=kwargs, wrappers=None if wrappers is None else list(map(dict, wrappers)))
    return checked


def _check_names(settings: Mapping[str, Any]) -> None:
    """Name a misspelt key among those that decide which other settings there are."""
    kind = str(setting(settings, "policy.type", None))
    policy = BUILT_IN[kind][1] if kind in BUILT_IN else PolicySettings
    groups = {
        "policy": policy,
        "agents": AgentSettings,
        "log": LogSettings,
        "replay": ReplaySettings,
        **ENHANCERS,
        "reward_model": reward_models.RewardModelSettings,
    }
    known = {
        **fields_of(EngineSettings),
        **groups,
        "data": DataSettings,
        "recipe": Part,
        "stages": None,
        _EXTENDS: None,
    }
    if _EXTENDS in settings:
        raise ConfigError("extends belongs in a file. Name what to start from in place of the preset.")
    if unknown := [no_such_setting("", name, known) for name in settings if name not in known]:
        raise ConfigError("\n".join(unknown))
    if isinstance(given := settings.get("policy"), Mapping) and "type" not in given:
        for name in given:
            if hint := did_you_mean(name, ["type"]):
                raise ConfigError(f"policy.{name}: no such setting.{hint}")


def in_steps(value: Any, env_steps: int) -> Any:
    """Turn a schedule's `[50%, value]` into the step at that share of the run."""
    match value:
        case Mapping():
            return {key: value[key] if key == "kwargs" else in_steps(value[key], env_steps) for key in value}
        case [str(share), level] if re.fullmatch(r"\d+(\.\d+)? ?%", share):
            return [documents.ShareOfRun(round(float(share[:-1]) * env_steps / 100), share), level]
        case [*items]:
            return [in_steps(item, env_steps) for item in items]
    return value


def _schedules_in_steps(value: Any, env_steps: int) -> Any:
    """Among a part's `kwargs`, only what has the shape of a schedule is one."""
    if isinstance(value, Mapping):
        return {key: _schedules_in_steps(value[key], env_steps) for key in value}
    return in_steps(value, env_steps) if is_schedule(value) else value


def _with_shares(checked: Any, given: Any) -> Any:
    """Checking makes plain numbers of the steps that `in_steps` gave."""
    if isinstance(checked, dict) and isinstance(given, Mapping):
        return {key: _with_shares(value, given.get(key)) for key, value in checked.items()}
    if isinstance(checked, list) and isinstance(given, list) and len(checked) == len(given):
        return [_with_shares(*pair) for pair in zip(checked, given, strict=True)]
    return given if isinstance(given, documents.ShareOfRun) else checked
