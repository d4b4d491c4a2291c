import pytest

from engine.devices import best_device, choose_device, has_graphs
from tests.devices.stand_in import plugged_in


@pytest.fixture
def device(request):
    """A value for `run.device`: the stand-in under CUDA's rules, or the real one that `--device` names."""
    real = request.config.getoption("--device")
    if real is None:
        with plugged_in("cuda") as name:
            yield name
    elif (name := best_device() if real == "auto" else real) == "cpu":
        pytest.exit("torch finds no GPU. Install a build of torch for yours.", returncode=1)
    else:
        yield name


@pytest.fixture
def graph_device(device):
    """The same, for a test of CUDA graphs."""
    if not has_graphs(choose_device(device)):
        pytest.skip(f"{device} has no graphs")
    return device


@pytest.fixture
def mps(request):
    """The stand-in under MPS's rules."""
    if request.config.getoption("--device"):
        pytest.skip("a process can have one kind of accelerator, and the stand-in would take the real one's place")
    with plugged_in("mps") as name:
        yield name
