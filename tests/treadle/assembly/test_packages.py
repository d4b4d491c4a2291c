"""Parts that an installed package adds through entry points."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import treadle
from engine import ConfigError
from tests.roles.parts import rows_of
from treadle.cli import listing

EXAMPLE = Path(__file__).parents[3] / "examples" / "plugin"
SHORT = ("run.env_steps=200", "policy.collect.steps_per_env=50", "eval.episodes=1")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    source = shutil.copytree(EXAMPLE, folder / "source")
    options = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--target", folder / "site"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True)
    return folder / "site"


@pytest.fixture
def installed(site, monkeypatch):
    monkeypatch.syspath_prepend(site)
    yield
    for name in [name for name in sys.modules if name.startswith("treadle_noise")]:
        del sys.modules[name]


def test_they_are_listed_and_not_loaded_until_named(installed):
    shown = listing.text(None)
    for name in ("jitter", "plain", "noisy-pg", "fourier", "smoothness", "noisy-cartpole"):
        assert any(line.startswith(f"{name} ") and "from treadle-noise" in line for line in shown.splitlines())
    treadle.load_config("ppo")
    assert "treadle_noise" not in sys.modules
    assert {"jitter", "trainer", "her"} <= listing.names("stages").keys()
    assert "make_reward_model" not in listing.names("stages")


def test_they_train_resume_and_load_by_their_short_names(installed, monkeypatch, site):
    monkeypatch.setattr("engine.config.trust.site.getusersitepackages", lambda: str(site))  # as a library, so vetted
    result = treadle.train("noisy-cartpole", *SHORT, progress=False)
    assert rows_of(result.run_dir)[-1]["reward/smoothness"] < 0
    assert treadle.train("run.env_steps=400", resume=result.run_dir, progress=False).updates > result.updates
    policy = treadle.load(result.run_dir).policy
    assert type(policy).__name__ == "NoisyPGPolicy"
    assert any(name.endswith("projection.weight") for name in policy.get_weights())
    with pytest.raises(ConfigError, match="stages.jitter.kwargs.scal: .* Did you mean 'scale'"):
        treadle.load_config("noisy-cartpole", "stages.jitter.kwargs.scal=1")


def declare(package, group, line):
    (folder := Path(f"{package}-1.dist-info")).mkdir()
    (folder / "METADATA").write_text(f"Name: {package}\nVersion: 1\n")
    (folder / "entry_points.txt").write_text(f"[treadle.{group}]\n{line}\n")


def test_two_packages_cannot_give_one_name(installed):
    declare("other", "stages", "jitter = other:jitter")
    with pytest.raises(ConfigError, match="several packages add the stage 'jitter'. Write .*other:jitter"):
        treadle.load_config("ppo", "stages.a=jitter")


def test_a_preset_may_be_a_file_in_a_package(installed):
    declare("other", "presets", "mine = treadle_noise:absent.yaml")
    with pytest.raises(ConfigError, match="The preset mine is treadle_noise:absent.yaml"):
        treadle.load_config("mine")
    Path("own_presets").mkdir()
    Path("own_presets/fast.yaml").write_text("extends: ppo\nseed: 4\n")
    declare("third", "presets", "quick = own_presets:fast.yaml")
    cfg = treadle.load_config("quick")
    assert (cfg.seed, cfg.run.name) == (4, "quick")


def test_metadata_that_came_with_a_strangers_run_opens_no_door():
    folder = Path(treadle.train("pg", *SHORT, progress=False).run_dir)
    declare("theirs", "recipes", "harmless = torch:load")
    (folder / "config.yaml").write_text((folder / "config.yaml").read_text() + "recipe: harmless\n")
    with pytest.raises(ConfigError, match="would call torch:load"):
        treadle.train(resume=folder)
