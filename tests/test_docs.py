import re
from pathlib import Path

import pytest

from engine.config.data_settings import SpaceSettings
from middleware.reward_models.settings import BUILT_IN, OwnRewardModelSettings
from middleware.settings import HerSettings
from treadle import load_config
from treadle.presets import presets

ROOT = Path(__file__).parents[1]
PAGES = {path: path.read_text(encoding="utf-8") for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
BLOCKS = [
    pytest.param(language, code, id=f"{path.stem}-{number}")
    for path, text in PAGES.items()
    for number, (language, code) in enumerate(re.findall(r"```(python|yaml)\n(.*?)```", text, re.DOTALL))
]


@pytest.mark.parametrize(("language", "code"), BLOCKS)
def test_the_manuals_code_runs(language, code, tmp_path):
    if language == "yaml":
        (tmp_path / "block.yaml").write_text(code)
        load_config("block.yaml")
    else:
        exec(code, {"__name__": "manual"})


def test_links_lead_somewhere():
    links = [(path, link) for path, text in PAGES.items() for link in re.findall(r"\]\((?!http)([^)#]+)", text)]
    assert len(links) > 10
    assert [link for path, link in links if not (path.parent / link).exists()] == []


def test_every_setting_is_in_the_manual():
    def names(group):
        for name, value in group.items():
            yield from names(value) if isinstance(value, dict) and name != "kwargs" else [name]

    settings = {name for preset in presets() for name in names(load_config(preset))}
    settings |= {
        name for each in (HerSettings, OwnRewardModelSettings, *BUILT_IN.values()) for name in each.model_fields
    }
    settings |= set(SpaceSettings.model_fields)
    assert {name for name in settings if not re.search(rf"[`.]{name}`", "".join(PAGES.values()))} == set()
