import gc

import psutil
import pytest

from tests.roles.parts import alive, shared_memory


@pytest.fixture(autouse=True)
def nothing_is_left():
    """However a test's run ends, it leaves no process and no shared memory."""
    before = set(psutil.Process().children())
    yield
    assert alive(set(psutil.Process().children()) - before) == []
    gc.collect()
    assert shared_memory() == []
