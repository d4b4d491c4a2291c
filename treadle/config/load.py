"""From a preset or file, and overrides, to a whole checked config."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Any

from easydict import EasyDict

import policies
from engine.checkpoint.run_folder import CONFIG_FILE, config_file, locate, saved_config
from engine.config import documents, imports
from engine.config.agent_settings import AgentSettings
from engine.config.bundles import Bundle
from engine.config.changes import as_when_saved
from engine.config.data_settings import DataSettings
from engine.config.schema import EngineSettings, ReplaySettings, group, setting
from engine.config.sizes import check_sizes
from engine.config.suggestions import fields_of, no_such_setting
from engine.config.trust import TrustPolicy
from engine.errors import ConfigError, did_you_mean
from engine.notices import log
from middleware.reward_models import settings as reward_models
from middleware.sample.settings import HerSettings
from policies.algorithms import BUILT_IN
from policies.core.settings import PolicySettings
from treadle.config.agents import checked_with_agents, has_agents
from treadle.config.enhancers import ENHANCERS, enhancer_groups
from treadle.config.offline import offline_groups
from treadle.config.presets import presets

_EXTENDS, _MOST_FILES = "extends", 16
_UNPLACED = "policies.built:"  # older runs name every class from build_policy so, wherever it was made
# From Python, each of these groups may be given the thing itself in place of settings.
_NAMING_KEYS = {"env": "id", "data": "source", "policy": "type", "reward_model": "type"}


class UnusedDataError(ConfigError):
    """Nothing in the config reads `data.source`."""


def load_config(preset: str | PathLike[str], *assignments: str, **overrides: Any) -> EasyDict:
    """The config of a preset or YAML file, with every default filled in.

    Change it with texts as on the command line (`"policy.nstep=3"`), or with keywords (`seed=1`,
    `policy={"nstep": 3}`). `env=`, `policy=` and `reward_model=` also take a name, or your own function or class.
    """
    path = _locate(preset, Path())
    return _resolved(_files(path, documents.read_yaml(path)), path.stem, assignments, overrides)


def _resolved(
    files: Sequence[Mapping[str, Any]], name: str, assignments: Sequence[str], overrides: Mapping[str, Any]
) -> EasyDict:
    texts: dict[str, Any] = {}
    for assignment in assignments:
        texts = documents.merge(texts, _named(documents.parse_overrides([assignment])))
    keywords = _named(documents.expand(_named(dict(overrides))))
    settings: dict[str, Any] = {"run": {"name": name}}
    for changes in (*files, texts, keywords):
        kind = setting(settings, "reward_model.type", "none")
        if setting(changes, "reward_model.type", kind) != kind:
            settings.pop("reward_model", None)  # those settings were the other model's
        if setting(changes, "policy.collect.episodes", None):
            (setting(settings, "policy.collect", None) or {}).pop("steps_per_env", None)  # episodes take its place
        settings = documents.merge(settings, changes)
    checked = _checked(_named(settings))
    documents.check_readable(checked)
    check_sizes(checked)
    return documents.to_easydict(checked)


@contextmanager
def config_to_train(
    preset: Any, assignments: Sequence[str], overrides: Mapping[str, Any], resume: Any, trust: bool
) -> Iterator[EasyDict]:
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
    assignments = [*([] if preset is None else [preset]), *assignments]
    run_dir = locate(resume)[0]
    trust_policy = TrustPolicy(run_dir.resolve(), trust)
    with trust_policy.active():
        path, saved = config_file(run_dir), saved_config(run_dir)
        cfg = _resolved(_files(path, saved), path.stem, [*as_when_saved(saved), *assignments], overrides)
        given = documents.merge(documents.parse_overrides(assignments), documents.expand(overrides))
        if setting(given, "run.cluster", None) is None:
            trust_policy.before_connecting(cfg.run.cluster)
        yield cfg


def repeating(preset: str | PathLike[str], trust: bool) -> AbstractContextManager[None]:
    """Around the use of a preset or file. If it is a run's own config, the code that came with that run stays shut."""
    if trust or not _is_of_a_run(preset):
        return nullcontext()
    return Bundle(_locate(preset, Path())).closed()


def _is_of_a_run(preset: str | PathLike[str]) -> bool:
    path = _locate(preset, Path())
    return path.name == CONFIG_FILE and path.with_name("checkpoints").is_dir()


def is_offline(cfg: Any) -> bool:
    return "data" in cfg and "collect" not in cfg["policy"]


def check_has_data(cfg: Any) -> None:
    """For a config that is about to be trained. One that is only looked at needs none."""
    if "data" in cfg and cfg.data.source is None:
        raise ConfigError(
            f"{cfg.policy.type if is_offline(cfg) else 'The reward model'} learns from recorded data. Set data.source "
            "to a Minari dataset's id or folder, or to an .npz or HDF5 file. `treadle collect` makes one from a run."
        )


def policy_class(cfg: Mapping[str, Any]) -> Any:
    """The class that `policy.type` names."""
    kind = setting(cfg, "policy.type", None)
    if isinstance(kind, str) and kind in BUILT_IN:
        return getattr(policies, BUILT_IN[kind][0])
    if not isinstance(kind, str) or ":" not in kind:
        problem = "is not set." if kind is None else f"'{kind}' is unknown.{did_you_mean(str(kind), BUILT_IN)}"
        raise ConfigError(f"policy.type {problem} Use {', '.join(BUILT_IN)}, or module:Name for your own.")
    is_unplaced = kind.startswith(_UNPLACED) and not imports.registered_objects([kind]) and "<" not in kind
    found = _unplaced_policy(kind) if is_unplaced else imports.resolve(kind, "policy.type", (("compute_actions",),))
    if not (isinstance(found, type) and issubclass(found, policies.Policy) and hasattr(found, "settings")):
        raise ConfigError(f"policy.type: {kind} is not a policy class. Make one with build_policy.")
    return found


@cache
def _unplaced_policy(kind: str) -> object:
    name = kind.removeprefix(_UNPLACED)
    own = "pass the class again: policy=NAME from Python, or policy.type=module:NAME"
    if name not in [each for each, _ in BUILT_IN.values()]:
        raise ConfigError(f"policy.type: {kind} does not say which module has that policy. To open the run, {own}.")
    log.warning(f"{kind} is taken to be Treadle's own {name}. If the run trained a variant of that name, {own}.")
    return getattr(policies, name)


def named_policy(observation_space: Any, action_space: Any, settings: Mapping[str, Any], **options: Any) -> Any:
    """A policy of the class that its own settings name."""
    return policy_class({"policy": settings})(observation_space, action_space, settings, **options)


def _locate(preset: str | PathLike[str], folder: Path) -> Path:
    known = presets()
    if isinstance(preset, str) and preset in known:
        return known[preset]
    if os.path.isfile(path := folder / os.path.expanduser(preset)):  # noqa: PTH111, PTH113 (Path's raise on odd names)
        return path
    raise ConfigError(
        f"There is no preset or file '{path}'.{did_you_mean(str(preset), known)} The presets are {', '.join(known)}."
    )


def _files(path: Path, settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The settings of a file and of those that it extends, the furthest first."""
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
        checked = checked_with_agents(settings, _checked_for_one, _trains_on)
        return {**checked, "agents": in_steps(checked["agents"], checked["run"]["env_steps"])}
    if settings.get("agents") is not None:
        raise ConfigError("agents is for an environment with several. Set env.type=pettingzoo, or agents=null.")
    return _checked_for_one(settings)


def _trains_on(settings: Mapping[str, Any]) -> str:
    kind = setting(settings, "policy.type", None)
    return (BUILT_IN[kind][1] if isinstance(kind, str) and kind in BUILT_IN else policy_class(settings)).trains_on


def _checked_for_one(settings: Mapping[str, Any]) -> dict[str, Any]:
    engine = EngineSettings.of(settings)
    own = {name: in_steps(value, engine.run.env_steps) for name, value in settings.items() if name != "env"}
    kind = setting(own, "policy.type", None)
    built_in = isinstance(kind, str) and kind in BUILT_IN
    policy_settings: type[PolicySettings] = BUILT_IN[kind][1] if built_in else policy_class(own).settings
    groups: dict[str, Any] = {"policy": group(own, "policy", policy_settings)}
    trains_on = _trains_on(own)
    if policy_settings.needs_agents and not has_agents(settings):
        raise ConfigError(f"{kind} needs several agents. Set env.type=pettingzoo, and env.id to such an environment.")
    reward_models.check_suits(own, kind, trains_on)
    groups |= enhancer_groups(own, trains_on)
    if any(model.needs_data for model in reward_models.models_in(own).values()):
        groups["data"] = group(own, "data", DataSettings)
    elif trains_on != "dataset" and own.get("data") is not None and "data" not in groups:
        offline = ", ".join(name for name, (_, each) in BUILT_IN.items() if each.trains_on == "dataset")
        raise UnusedDataError(
            f"data.source would have no effect: {kind} collects its own data. Use one of {offline}, or a reward "
            "model that learns from demonstrations, such as gail."
        )
    if trains_on != "dataset" and engine.env.id is None:
        raise ConfigError(f"env.id is null, but {kind} collects its data in an environment. Name one.")
    if trains_on == "dataset":
        engine.env.id = setting(settings, "env.id", None)
        groups |= offline_groups(own, engine, getattr(policy_settings, "learns_from", "transitions"))
    elif trains_on == "replay":
        groups["replay"] = group(own, "replay", ReplaySettings)
        groups["her"] = None if own.get("her") is None else group(own, "her", HerSettings)
    else:
        if own.get("replay") is not None and "mb_mpo" in groups:
            raise ConfigError(f"replay: {kind} keeps real steps only to fit its models. Set mb_mpo.replay_size.")
        for name in ("replay", "her"):
            if own.get(name) is not None:
                raise ConfigError(f"{name}: {kind} trains on fresh data and has no replay. Unset it, or use dqn.")
    dumped = {name: None if each is None else documents.plain(each.model_dump()) for name, each in groups.items()}
    dumped = _with_shares({**dumped, "reward_model": documents.plain(reward_models.resolved_group(own))}, own)
    checked = {**engine.model_dump(), **dumped}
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
        "replay": ReplaySettings,
        "her": HerSettings,
        **ENHANCERS,
        "reward_model": reward_models.RewardModelSettings,
    }
    known = {**fields_of(EngineSettings), **groups, "data": DataSettings, _EXTENDS: None}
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
            return {key: item if key == "kwargs" else in_steps(item, env_steps) for key, item in value.items()}
        case [str(share), level] if re.fullmatch(r"\d+(\.\d+)? ?%", share):
            return [documents.ShareOfRun(round(float(share[:-1]) * env_steps / 100), share), level]
        case [*items]:
            return [in_steps(item, env_steps) for item in items]
    return value


def _with_shares(checked: Any, given: Any) -> Any:
    """Checking makes plain numbers of the steps that `in_steps` gave."""
    if isinstance(checked, dict) and isinstance(given, Mapping):
        return {key: _with_shares(value, given.get(key)) for key, value in checked.items()}
    if isinstance(checked, list) and isinstance(given, list) and len(checked) == len(given):
        return [_with_shares(*pair) for pair in zip(checked, given, strict=True)]
    return given if isinstance(given, documents.ShareOfRun) else checked
