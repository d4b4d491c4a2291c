import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKAGES = {"engine", "policies", "middleware", "treadle"}


def test_an_installed_copy_has_every_file_and_trains(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "runs"))
    install = ["install", "--quiet", "--no-deps", "--no-build-isolation", "--no-index", "--target", site, source]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True, capture_output=True)
    assert {path.name for path in site.iterdir() if "." not in path.name} == PACKAGES | {"bin"}
    for folder in [*PACKAGES, "configs"]:
        installed = site / ("treadle/configs" if folder == "configs" else folder)
        files = [path.relative_to(source / folder) for path in (source / folder).rglob("*.*")]
        assert [file for file in files if not (installed / file).is_file()] == []
    shutil.rmtree(source)
    script = "import treadle; print(treadle.train('pg', 'run.env_steps=1').updates, treadle.__file__)"
    environment = os.environ | {"PYTHONPATH": str(site)}
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment, check=True)
    assert done.stdout.strip() == f"1 {site / 'treadle' / '__init__.py'}"
