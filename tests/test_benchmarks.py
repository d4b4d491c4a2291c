"""No test runs a benchmark, so a name that moves would break one unseen."""

import ast
from pathlib import Path

import pytest

from engine.config.trust import PACKAGES

SCRIPTS = sorted((Path(__file__).parents[1] / "benchmarks").glob("*.py"))


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
def test_what_a_benchmark_imports_from_treadle_exists(script):
    for node in ast.walk(ast.parse(script.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] in PACKAGES:
            for name in (each.name for each in node.names):
                assert hasattr(__import__(node.module, fromlist=[name]), name), f"{node.module} has no {name}"
