"""`treadle list`: the short names of parts. What a package adds is not loaded."""

from engine.config.parts import Kind
from engine.errors import ConfigError, did_you_mean
from middleware.monitor.settings import LOGGERS
from middleware.reward_models.settings import REWARD_MODELS
from policies.networks.settings import ENCODERS
from treadle.config.algorithms import POLICIES
from treadle.config.presets import PRESETS, presets, summary
from treadle.config.stages import RECIPES, STAGES, built_in_stages

KINDS = {
    "presets": PRESETS,
    "stages": STAGES,
    "recipes": RECIPES,
    "policies": POLICIES,
    "encoders": ENCODERS,
    "reward_models": REWARD_MODELS,
    "loggers": LOGGERS,
}


def names(kind: str) -> dict[str, str]:
    """Each short name of this kind, with a word on what it is or where it comes from."""
    if kind not in KINDS:
        raise ConfigError(f"There is no kind of part '{kind}'.{did_you_mean(kind, KINDS)} Use {', '.join(KINDS)}.")
    if kind == "presets":
        built_in = {name: summary(path) for name, path in presets().items()}
    else:
        built_in = dict.fromkeys(built_in_stages() if kind == "stages" else KINDS[kind].built_in, "")
    return built_in | {name: source for name, source in _installed(KINDS[kind]).items() if name not in built_in}


def text(kind: str | None) -> str:
    sections = [_lines(names(kind or "presets"))]
    for title, each in KINDS.items():
        if kind is None and each is not PRESETS and (added := _installed(each)):
            sections.append(f"Installed {title.replace('_', ' ')}:\n{_lines(added)}")
    return "\n\n".join(sections)


def _installed(kind: Kind) -> dict[str, str]:
    entries = kind.installed().items()
    return {name: f"{entry.value}, from {entry.dist.name if entry.dist else 'a package'}" for name, entry in entries}


def _lines(described: dict[str, str]) -> str:
    width = max(map(len, described), default=0)
    return "\n".join(f"{name:{width}}  {text}".rstrip() for name, text in described.items())
