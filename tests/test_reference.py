"""The manual's config reference is made from the settings classes. `python -m tests.test_reference` writes it."""

import json
from pathlib import Path
from typing import Literal, get_args, get_origin

from engine.config.agent_settings import AgentSettings
from engine.config.data_settings import DataSettings
from engine.config.parts import Part
from engine.config.schema import EngineSettings, ReplaySettings
from engine.config.suggestions import group_in
from engine.config.types import Settings
from middleware.monitor.settings import LogSettings
from middleware.reward_models import settings as reward_models
from policies.algorithms import BUILT_IN
from policies.networks.settings import ENCODERS
from treadle import load_config
from treadle.config.enhancers import ENHANCERS
from treadle.config.stages import StageSettings

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
HEAD = """# Config reference

This page lists every config key and its default, and is generated from the settings classes. A preset may change the
defaults, and `treadle explain PRESET --config` prints a preset's values.

- A default is in bold. If names of algorithms or reward models follow it, it holds for those. The rest take the default
  marked "otherwise", and if the row has none, they do not have the key.
- A key marked ~ takes a number or a [schedule](configuration.md).
- A group whose default is null is off until you set one of its keys.
"""
# Each section's title, the pages that explain it, and its settings: by the prefix of their keys, then by who has them.
SECTIONS = [
    (
        "Run",
        "[Configuration](configuration.md#run), [Checkpoints](checkpoints.md), [Roles](roles.md), "
        "[Loggers](loggers.md), [Diagnostics](diagnostics.md)",
    ),
    ("Pipeline", "[Your own parts](parts.md)"),
    ("Data", "[Replay](replay.md), [Offline learning](offline.md), [Several agents](multi-agent.md#policies)"),
    ("Enhancers", "[HER](replay.md), [Enhancers](enhancers.md), [Meta-learning](meta-learning.md)"),
    ("Reward models", "[Reward models](reward-models.md)"),
    ("Policies", "[Algorithms](algorithms.md) and the pages that it names"),
]
DATA = {"replay": ReplaySettings, "data": DataSettings, "agents": AgentSettings}
GROUPS = [
    {"": {"": EngineSettings}, "log.": {"": LogSettings}},
    {"recipe.": {"": Part}, "stages.NAME.": {"": StageSettings}},
    {f"{name}.": {"": settings} for name, settings in DATA.items()},
    {f"{name}.": {"": settings} for name, settings in ENHANCERS.items()},
    {"reward_model.": {**reward_models.BUILT_IN, "your own": reward_models.OwnRewardModelSettings}},
    {"policy.": {name: settings for name, (_, settings) in BUILT_IN.items()}},
]


def keys_of(settings, prefix, values=None):
    """Each key with its marks and choices, and its default."""
    for name, field in settings.model_fields.items():
        default = field.default if values is None else getattr(values, name)
        inner = None if get_origin(field.annotation) is list else group_in(field.annotation)
        if name == "encoder":  # a part, which is one setting
            yield f"`{prefix}{name}`", ["auto", *ENCODERS.built_in, "`module:Name`"], default
            continue
        if not isinstance(default, Settings):
            shown = "required" if field.is_required() else json.dumps(default).strip('"')
            scheduled = "function _schedule" in repr((field.annotation, field.metadata))
            yield f"`{prefix}{name}`" + " ~" * scheduled, choices_of(field.annotation), shown
        if inner:
            given = default if isinstance(default, Settings) else None
            yield from keys_of(type(given) if given else inner, f"{prefix}{name}.", given)


def choices_of(annotation):
    kinds = (annotation, *get_args(annotation))
    words = [word for kind in kinds if get_origin(kind) is Literal for word in get_args(kind)]
    return ["true", "false", *words] if words and bool in kinds else words


def rows_of(prefix, by_owner):
    choices, owners = {}, {}
    for owner, settings in by_owner.items():
        for key, words, default in keys_of(settings, prefix):
            choices.setdefault(key, {}).update(dict.fromkeys(words))
            owners.setdefault(key, {}).setdefault(default, []).append(owner)
    if len(by_owner) > 1:
        del owners[f"`{prefix}type`"]
        yield f"| `{prefix}type` | {', '.join(name for name in by_owner if ' ' not in name)}, `module:Name` | |"
    for key, by_default in sorted(owners.items(), key=lambda item: item[0].split("`")):
        usual = max(by_default, key=lambda default: len(by_default[default]))
        all_have_it = sum(map(len, by_default.values())) == len(by_owner)
        rest = [f"**{usual}**{' otherwise' * (len(by_default) > 1)}"] if all_have_it else []
        listed = [f"**{each}** {', '.join(who)}" for each, who in by_default.items() if not rest or each != usual]
        yield f"| {key} | {', '.join(choices[key])} | {'; '.join(listed + rest)} |".replace("  ", " ")


def page():
    lines = [HEAD]
    for (title, pages), groups in zip(SECTIONS, GROUPS, strict=True):
        rows = [row for prefix, by_owner in groups.items() for row in rows_of(prefix, by_owner)]
        lines += [f"## {title}", "", f"Explained in {pages}.", "", "| Key | Choices | Default |", "|-|-|-|", *rows, ""]
    return "\n".join(lines)


def test_the_reference_is_current():
    assert PAGE.read_text(encoding="utf-8") == page(), "Run: python -m tests.test_reference"


def test_it_shows_what_a_config_gets():
    assert load_config("sac").policy.learn.temperature == 1
    assert "| `policy.learn.temperature` ~ | | **1.0** sac, " in page()


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
