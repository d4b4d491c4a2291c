"""The `reward_model` group of a config. No torch, so that mistakes show at once."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import Field, field_validator, model_validator

from engine.config.data_settings import Location
from engine.config.parts import Kind, Part
from engine.config.types import Count, Fraction, Natural, NonNegative, Positive, Scheduled, Settings
from engine.errors import ConfigError, did_you_mean
from middleware.reward_models.preferences.teachers import TEACHERS, make_teacher
from policies.core.settings import is_schedule

_Share = Annotated[Fraction, Field(gt=0, lt=1)]

REWARD_MODELS = Kind(
    "reward model",
    "treadle.reward_models",
    built_in={
        "rnd": "middleware.reward_models.rnd:RndRewardModel",
        "icm": "middleware.reward_models.icm:IcmRewardModel",
        "ngu": "middleware.reward_models.ngu:NguRewardModel",
        "gail": "middleware.reward_models.gail:GailRewardModel",
        "red": "middleware.reward_models.red:RedRewardModel",
        "pwil": "middleware.reward_models.pwil:PwilRewardModel",
        "pdeil": "middleware.reward_models.pdeil:PdeilRewardModel",
        "trex": "middleware.reward_models.trex:TrexRewardModel",
        "drex": "middleware.reward_models.trex:DrexRewardModel",
        "guided-cost": "middleware.reward_models.guided_cost:GuidedCostRewardModel",
        "airl": "middleware.reward_models.airl:AirlRewardModel",
        "preferences": "middleware.reward_models.preferences.model:PreferenceRewardModel",
        "shaping": "middleware.reward_models.shaping:ShapingRewardModel",
        "saved": "middleware.reward_models.frozen:FrozenReward",
    },
    supplied=("cfg", "envs", "policy", "dataset", "observation_space", "action_space", "device"),
    members=(("estimate",),),
    strict=False,
)
POTENTIALS = Kind("potential", positional=("obs",))
PART_KEYS = ("teacher", "potential")  # the settings that name a part


class Call(NamedTuple):
    """How a model is made: from this class or function, with these keywords and the objects of these names."""

    found: Any
    kwargs: dict[str, Any]
    supplied: list[str]


class NoRewardModelSettings(Settings):
    fixed_on_resume = ("reward_model.*",)
    free_on_resume: ClassVar[tuple[str, ...]] = (
        "reward_model.weight",
        "reward_model.*.weight",
        "reward_model.learning_rate",
        "reward_model.*.learning_rate",
    )

    type: str | None = "none"


class RewardModelSettings(NoRewardModelSettings):
    """The class variables say where a model can be used."""

    needs_data: ClassVar[bool] = False
    trains_on: ClassVar[frozenset[str]] = frozenset({"fragments", "episodes", "replay", "dataset"})
    needs: ClassVar[str] = ""  # what it lacks with the others
    follows_episodes: ClassVar[bool] = False  # a step's reward depends on those before it
    when_frozen: ClassVar[dict[str, Any]] = {}

    weight: Scheduled = 1.0
    mode: Literal["add", "replace"] | None = None

    _path: str = "reward_model"
    _has_source: bool = False  # the config sets data.source

    def check_parts(self) -> None:
        """Refuse a function or class of the user's that these settings name, if it cannot be called with them."""

    def shortened(self) -> dict[str, Any]:
        """The changes under which a run of seconds, with nobody at hand, goes through all of the model's code."""
        return {}

    def call(self) -> Call:
        """Import the model, and check its `kwargs`."""
        found = REWARD_MODELS.find(str(self.type), "reward_model.type")
        kwargs = getattr(self, "kwargs", {})
        if not (inspect.isclass(found) or inspect.isfunction(found)):
            if kwargs:
                raise ConfigError(f"{self._path}.kwargs cannot reach {self.type}, which is already built. Unset them.")
            return Call(found, {}, [])
        kind = REWARD_MODELS if inspect.isclass(found) else replace(REWARD_MODELS, positional=("batch",))
        keywords = kind.keywords(found, self._path)
        defaults = keywords.defaults()
        own = {*kwargs, *(name for name in ("envs", "policy", "dataset") if defaults.get(name) is not None)}
        if getattr(found, "works_on_device", False) is not True:
            own.add("device")
        if "dataset" in defaults and not self._has_source:
            own.add("dataset")
        offered = [name for name in kind.supplied if name not in own]
        checked = keywords.checked(kwargs, offered, kind.strict)
        return Call(found, checked, [name for name in offered if name in keywords.parameters])


class OwnRewardModelSettings(RewardModelSettings):
    kwargs: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies defaults)

    @property
    def needs_data(self) -> bool:  # type: ignore[override]
        """This imports the model, which reading the other settings does not."""
        call = self.call_if_found()
        return call is not None and ("dataset" in call.supplied or getattr(call.found, "needs_data", False) is True)

    def check_parts(self) -> None:
        self.call_if_found()

    def call_if_found(self) -> Call | None:
        """A script may load its config before the model can be imported. Making the model then says what is wrong."""
        try:
            REWARD_MODELS.find(str(self.type), "reward_model.type")
        except ConfigError:
            if not self._has_source:
                return None
        return self.call()


class SavedSettings(RewardModelSettings):
    run: Location
    model: str | None = None  # which, if the run had several


class _NetworkSettings(RewardModelSettings):
    hidden_sizes: tuple[Count, ...] = (64, 64)
    learning_rate: Positive = 1e-3
    batch_size: Count = 256


class RndSettings(_NetworkSettings):
    features: Count = 32
    discount_factor: Fraction = 0.99


class IcmSettings(RndSettings):
    forward_weight: _Share = 0.2


class _Online(RewardModelSettings):
    trains_on = RewardModelSettings.trains_on - {"dataset"}
    needs = "the policy's own episodes"


class NguSettings(_Online, _NetworkSettings):
    follows_episodes = True

    features: Count = 32
    neighbours: Count = 10
    memory_size: Count = 30_000
    lifelong_cap: Annotated[Positive, Field(ge=1)] = 5.0


class _Demonstrated(RewardModelSettings):
    needs_data = True


class GailSettings(_Online, _Demonstrated, _NetworkSettings):
    actions: bool = True
    learning_rate: Positive = 3e-4
    batch_size: Count = 64
    entropy_weight: NonNegative = 1e-3
    gradient_penalty: NonNegative = 0.0
    absorbing: bool = True


class RedSettings(_Online, _Demonstrated, _NetworkSettings):
    actions: bool = True
    features: Count = 32
    updates: Count = 50
    median_reward: _Share = 0.9


class PwilSettings(_Online, _Demonstrated):
    follows_episodes = True

    actions: bool = True
    scale: Positive = 5.0
    sharpness: Positive = 5.0
    horizon: Count | None = None  # the longest demonstration's length
    expert_rows: Count = 2_000


class PdeilSettings(_Online, _Demonstrated):
    expert_share: _Share = 0.5
    ridge: Positive = 0.01
    recent_rows: Count = 2_000
    clone_updates: Count = 500


class TrexSettings(_Demonstrated, _NetworkSettings):
    actions: bool = False
    batch_size: Count = 32
    updates: Count = 500
    ensemble_size: Count = 5
    snippet_length: Count = 25
    output_penalty: NonNegative = 1e-3


class DrexSettings(_Online, TrexSettings):
    needs = "an environment to run its clone in"

    noise_levels: tuple[Fraction, ...] = (0.0, 0.25, 0.5, 0.75, 1.0)
    episodes_per_level: Count = 20
    clone_updates: Count = 500

    @field_validator("noise_levels")
    @classmethod
    def _can_be_ranked(cls, levels: tuple[float, ...]) -> tuple[float, ...]:
        if len(levels) < 2 or any(high - low < 0.1 - 1e-9 for low, high in pairwise(sorted(levels))):
            raise ValueError("should be two or more shares, at least 0.1 apart, or their episodes cannot be told apart")
        return levels


class GuidedCostSettings(_Demonstrated, _NetworkSettings):
    trains_on = frozenset({"fragments"})
    needs = "the probability of each fresh action, which ppo, a2c, impala and appo record"
    when_frozen: ClassVar[dict[str, Any]] = {"entropy_weight": 0.0}

    actions: bool = True
    batch_size: Count = 16
    updates: Count = 2
    recent_episodes: Count = 64
    cost_limit: Positive = 10.0
    entropy_weight: NonNegative = 1.0
    clone_updates: Count = 500


class AirlSettings(_Demonstrated, _NetworkSettings):
    trains_on, needs = GuidedCostSettings.trains_on, GuidedCostSettings.needs

    actions: bool = False
    batch_size: Count = 64
    gradient_penalty: NonNegative = 0.1
    earlier_rows: Count = 10_000


class PreferenceSettings(_Online, _NetworkSettings):
    free_on_resume = tuple(
        f"reward_model.{within}{key}"
        for within in ("", "preferences.")
        for key in ("labels", "round_labels", "round_steps", "teacher.kwargs", "teacher.kwargs.*")
    )
    when_frozen: ClassVar[dict[str, Any]] = {"teacher": "scripted"}

    teacher: Part = Part(type="scripted")
    labels: Natural = 200
    labels_from: tuple[Location, ...] = ()
    exploration_steps: Natural | None = None  # a tenth of the run
    round_labels: Count = 10
    round_steps: Count | None = None  # so many that the rounds take half of the rest of the run
    segment_length: Count = 50
    recent_segments: Annotated[Count, Field(ge=2, le=2_000)] = 100
    candidates: Count = 10  # for each pair that is asked about
    ensemble_size: Annotated[Count, Field(ge=2)] = 3
    updates: Count = 10  # for each new label
    batch_size: Count = 16
    actions: bool = True
    output_penalty: NonNegative = 1e-3

    @field_validator("teacher", mode="before")
    @classmethod
    def _scripted_unless_named(cls, given: object) -> object:
        return {"type": "scripted", **given} if isinstance(given, Mapping) else given

    @field_validator("labels_from", mode="before")
    @classmethod
    def _one_or_several(cls, given: object) -> object:
        return () if given is None else given if isinstance(given, list | tuple) else (given,)

    @model_validator(mode="after")
    def _has_labels(self) -> Self:
        if not (self.labels or self.labels_from):
            raise ValueError("labels=0 leaves nothing to learn from. Raise it, or name an earlier run in labels_from")
        return self

    def check_parts(self) -> None:
        if _is_at_hand(TEACHERS, self.teacher):
            make_teacher(self.teacher, f"{self._path}.teacher", None)

    def shortened(self) -> dict[str, Any]:
        unattended = {"teacher": "scripted"} if self.teacher.type == "browser" else {}
        return {"exploration_steps": 8, "round_steps": 16, "round_labels": 3, "segment_length": 4, **unattended}


class ShapingSettings(RewardModelSettings):
    potential: Part
    bootstraps: bool | None = None  # at a time limit; by default, unless the policy trains on whole episodes

    @model_validator(mode="before")
    @classmethod
    def _has_potential(cls, given: object) -> object:
        if isinstance(given, Mapping) and given.get("potential") is None:
            raise ValueError("shaping needs `potential`, the module:Name of a function of a batch of observations")
        return given

    def check_parts(self) -> None:
        key = f"{self._path}.potential"
        if _is_at_hand(POTENTIALS, self.potential):
            POTENTIALS.arguments(POTENTIALS.find(self.potential.type, key), self.potential.kwargs, key, {})


def _is_at_hand(kind: Kind, part: Part) -> bool:
    """An agent is loaded without the script that taught it. Making the model says what is wrong with a name."""
    try:
        kind.find(part.type, "reward_model")
    except ConfigError:
        return False
    return True


BUILT_IN: dict[str, type[RewardModelSettings]] = {
    "rnd": RndSettings,
    "icm": IcmSettings,
    "ngu": NguSettings,
    "gail": GailSettings,
    "red": RedSettings,
    "pwil": PwilSettings,
    "pdeil": PdeilSettings,
    "trex": TrexSettings,
    "drex": DrexSettings,
    "guided-cost": GuidedCostSettings,
    "airl": AirlSettings,
    "preferences": PreferenceSettings,
    "shaping": ShapingSettings,
    "saved": SavedSettings,
}


def short_name(kind: str) -> str:
    """What a model goes by in a list, in logs and in checkpoints."""
    return kind.rpartition(":")[2].rpartition(".")[2]


def by_name(group: Mapping[str, Any]) -> dict[str, Any]:
    """A list of models as `type: [a, b]`, with each one's settings under its name.

    It may be written as a list of groups, or with one `weight` for each.
    """
    given, result = group.get("type"), dict(group)
    if not isinstance(given, list | tuple):
        return result
    entries = [dict(entry) if isinstance(entry, Mapping) else {"type": entry} for entry in given]
    result["type"] = kinds = [str(entry.pop("type", None)) for entry in entries]
    if "weight" in result:
        weights = result.pop("weight")
        if not isinstance(weights, list | tuple) or len(weights) != len(kinds) or _is_one_schedule(weights):
            raise ConfigError(
                f"reward_model.weight should list one weight or schedule for each of {len(kinds)} models. "
                f"Or set one, as in reward_model.{short_name(kinds[0]) if kinds else 'NAME'}.weight."
            )
        entries = [{**entry, "weight": weight} for entry, weight in zip(entries, weights, strict=True)]
    for name, entry in zip(map(short_name, kinds), entries, strict=True):
        if entry and isinstance(own := result.get(name) or {}, Mapping):  # anything else is refused later
            result[name] = {**own, **entry}
    return result


def _is_one_schedule(weights: Any) -> bool:
    return is_schedule(weights) and not is_schedule(weights[0])


def models_in(cfg: Mapping[str, Any]) -> dict[str, RewardModelSettings]:
    """The checked settings of each model that the config names."""
    models = _models_in(cfg.get("reward_model") or {})
    for each in models.values():
        each._has_source = isinstance(data := cfg.get("data"), Mapping) and data.get("source") is not None
    return models


def _models_in(given: Any) -> dict[str, RewardModelSettings]:
    group = by_name(given) if isinstance(given, Mapping) else {}
    kinds = group.get("type") or "none"
    if not isinstance(kinds, list):
        if kinds == "none":
            if key := min(group.keys() & {"weight", "mode"}, default=None):
                raise ConfigError(f"reward_model.{key} would have no effect: reward_model.type is none. Name a model.")
            NoRewardModelSettings.check(
                {**group, "type": None} if isinstance(given, Mapping) else given, "reward_model"
            )
            return {}
        return {short_name(str(kinds)): _checked(str(kinds), group, "reward_model")}
    names = [short_name(kind) for kind in kinds]
    if len({"type", "weight", *names}) < len(names) + 2:
        raise ConfigError(f"reward_model.type: each model in a list needs a name of its own (got {', '.join(names)}).")
    if stray := min(map(str, group.keys() - {"type", *names}), default=None):
        raise ConfigError(
            f"reward_model.{stray}: with a list of models, a setting goes under one of their names, as in "
            f"reward_model.{names[0]}.weight.{did_you_mean(stray, names)}"
        )
    pairs = zip(names, kinds, strict=True)
    return {name: _checked(kind, group.get(name) or {}, f"reward_model.{name}") for name, kind in pairs}


def _checked(kind: str, group: Any, path: str) -> RewardModelSettings:
    if kind not in BUILT_IN and ":" not in kind and kind not in (known := [*BUILT_IN, *REWARD_MODELS.installed()]):
        raise ConfigError(
            f"reward_model.type: unknown model '{kind}'.{did_you_mean(kind, known)} "
            f"Use none by itself, {', '.join(known)}, or module:Name for your own."
        )
    if isinstance(group, Mapping) and str(group.get("type", kind)) != kind:
        raise ConfigError(f"{path}.type would have no effect. Change the list in reward_model.type.")
    settings = BUILT_IN.get(kind, OwnRewardModelSettings)
    checked = settings.check({**group, "type": kind} if isinstance(group, Mapping) else group, path)
    checked._path = path
    return checked


def resolved_group(cfg: Mapping[str, Any]) -> dict[str, Any]:
    """The group with every default filled in."""
    models = models_in(cfg)
    if models and isinstance(cfg["reward_model"]["type"], list | tuple):
        groups = {name: each.model_dump(exclude={"type"}) for name, each in models.items()}
        return {"type": [each.type for each in models.values()], **groups}
    return next(iter(models.values()), NoRewardModelSettings()).model_dump()


def settings_for(cfg: Mapping[str, Any], kind: str) -> Any:
    """A built-in model's settings; its defaults if the config does not name it."""
    chosen = models_in(cfg).get(kind)
    return chosen if isinstance(chosen, BUILT_IN[kind]) else _checked(kind, {}, "reward_model")


def check_suits(cfg: Mapping[str, Any], algorithm: str, trains_on: str) -> None:
    """Refuse a model that cannot work under this algorithm, or that cannot be called with its `kwargs`."""
    for name, model in models_in(cfg).items():
        model.check_parts()
        if trains_on not in model.trains_on:
            raise ConfigError(f"reward_model.type={name} cannot work under {algorithm}: it needs {model.needs}.")
        if model.follows_episodes and model.needs_data and cfg.get("her") is not None:
            raise ConfigError(f"reward_model.type={name} fixes each reward as it is collected, so her cannot relabel.")
