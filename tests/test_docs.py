import re
import shlex
import subprocess
import sys
from pathlib import Path
from unittest.mock import MagicMock

import pytest

from engine.config.data_settings import SpaceSettings
from middleware.reward_models.settings import BUILT_IN, OwnRewardModelSettings
from middleware.sample.settings import HerSettings
from treadle import load_config
from treadle.config.presets import presets

ROOT = Path(__file__).parents[1]
PAGES = {path: path.read_text(encoding="utf-8") for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
BLOCKS = [
    pytest.param(language, code, id=f"{path.stem}-{number}")
    for path, text in PAGES.items()
    for number, (language, code) in enumerate(re.findall(r"```(python|yaml)\n(.*?)```", text, re.DOTALL))
    if path.stem not in ("tutorial", "shipping", "parts", "study")  # these go on from their shell commands
]


@pytest.mark.parametrize(("language", "code"), BLOCKS)
def test_the_manuals_code_runs(language, code, tmp_path, monkeypatch):
    trackers = {name: MagicMock() for name in ("wandb", "mlflow") if f"import {name}" in code}
    for name, tracker in trackers.items():
        monkeypatch.setitem(sys.modules, name, tracker)
    if language == "yaml":
        (tmp_path / "block.yaml").write_text(code)
        load_config("block.yaml")
    else:
        exec(code, {"__name__": "manual"})
    assert all("collect/return" in str(tracker.mock_calls) for tracker in trackers.values())


def follow(*pages):
    follow_text("".join(PAGES[ROOT / f"docs/{page}.md"] for page in pages))


def follow_text(text):
    """Write the files that the text names, and run its code and commands."""
    for name, language, code in re.findall(r"(?:`(\w+\.\w+)`:\n\n)?```(\w+)\n(.*?)```", text, re.DOTALL):
        if name:
            Path(name).write_text(code)
        elif language == "python":
            exec(code, {})
        elif language == "sh":
            for program, *arguments in (shlex.split(line, comments=True) for line in code.splitlines()):
                command = [Path(sys.executable).with_name(program), *arguments]
                done = subprocess.run(command, capture_output=True, text=True)
                assert done.returncode == 0, done.stderr
                assert "Warning" not in done.stderr
                assert "\x1b" not in done.stdout + done.stderr


@pytest.mark.learning
def test_the_page_on_parts():
    follow("parts")
    assert len(list(Path("runs").glob("**/config.yaml"))) == 7


@pytest.mark.learning
def test_the_tutorial_from_first_run_to_shipping():
    follow("tutorial", "shipping")
    assert {"bonus.svg", "corridor.gif", "corridor.onnx", "first.mp4"} <= {path.name for path in Path().iterdir()}


@pytest.mark.learning
def test_the_tutorial_from_a_question_to_a_figure():
    follow("study")
    assert len(list(Path("runs/study").glob("*/*/result.json"))) == 30
    assert all(Path(name).read_bytes().startswith(b"%PDF") for name in ("runs/study/returns.pdf", "aggregate.pdf"))
    assert "Interquartile mean & ppo" in Path("aggregate.tex").read_text()


@pytest.mark.learning
def test_the_readmes_first_screen():
    screen = PAGES[ROOT / "README.md"].partition("\n## ")[0]
    follow_text(screen[screen.index("A stage or a reward model") :])
    assert len(list(Path("runs").glob("*/*/*/result.json"))) == 12


def test_links_lead_somewhere():
    def exists(page, target, anchor):
        page = (page.parent / target).resolve() if target else page
        headings = re.findall(r"^#+ (.*)", PAGES.get(page, ""), re.MULTILINE)
        anchors = {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
        return page.exists() and anchor in {"", *anchors}

    pattern = r"\]\((?!http)([^)#]*)#?([^)]*)"
    links = [(path, *link) for path, text in PAGES.items() for link in re.findall(pattern, text)]
    assert len(links) > 10
    assert [link for link in links if not exists(*link)] == []


def test_every_setting_is_in_the_manual():
    def names(group):
        for name, value in group.items():
            yield from names(value) if isinstance(value, dict) and name != "kwargs" else [name]

    settings = {name for preset in presets() for name in names(load_config(preset))}
    settings |= {
        name for each in (HerSettings, OwnRewardModelSettings, *BUILT_IN.values()) for name in each.model_fields
    }
    settings |= set(SpaceSettings.model_fields)
    explained = "".join(text for path, text in PAGES.items() if path.stem != "reference")
    assert {name for name in settings if not re.search(rf"[`.]{name}`", explained)} == set()
