"""The compiler uses private names of torch's. Without them, Treadle runs eagerly and says so."""

import json
import os
import re
import subprocess
import sys

import pytest

import treadle
from engine.compiler.native.building import missing_compiler
from tests.platforms.changed_torch import CHANGES, SHORT
from tests.roles.parts import ROOT

pytestmark = pytest.mark.skipif(missing_compiler() is not None, reason="needs a C++ compiler")


def trained_without(*names):
    command = [sys.executable, "-m", "tests.platforms.changed_torch", *names]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), done.stderr


@pytest.mark.parametrize(
    ("names", "missed"),
    [(list(CHANGES), "_python_dispatch|_pytree"), (["_cdata"], "_cdata"), (["_schema"], "_schema")],
    ids=["on import", "on reading a tensor", "on recording an operation"],
)
def test_a_name_that_is_missed(names, missed):
    outcomes, said = trained_without(*names)
    eager = treadle.train(*SHORT, "run.compile=false", progress=False)
    assert eager.updates > 10
    assert outcomes["false"] == outcomes["auto"] == eager.weights_sha256
    assert len(re.findall(f"runs eagerly: .*({missed})", said)) == 1
    assert re.match(f"Cannot compile .*({missed}).*With run.compile=auto it runs eagerly", outcomes["true"])
