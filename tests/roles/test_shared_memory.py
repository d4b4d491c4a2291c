import os

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from engine import TreadleError, make_batch
from engine.data.batch import to_arrays
from engine.distributed.shared_memory import SharedMemoryLink, new_memory
from engine.distributed.transport import Packet


@pytest.fixture
def ends():
    (down_out, down_in), (up_out, up_in), down, up = os.pipe(), os.pipe(), new_memory(), new_memory()
    links = SharedMemoryLink(up_out, up, down_in, down), SharedMemoryLink(down_out, os.dup(down), up_in, os.dup(up))
    yield links
    for link in links:
        link.release()


def test_a_tree_arrives_with_its_channel_version_and_types(ends):
    transposed = np.arange(6, dtype=np.uint8).reshape(2, 3).T
    batch = make_batch({"obs": {"values": transposed}, "done": np.array([True, False, True])})
    tree = {"batch": batch, "weights": torch.tensor(2.5), "none": np.zeros((0, 2)), 3: ("é", None, float("inf"))}
    ends[0].send(Packet.of("rollout", tree, version=7))
    packet = ends[1].receive(wait=False)
    got = packet.open()
    assert (packet.channel, packet.version, got[3], got["none"].shape) == ("rollout", 7, tree[3], (0, 2))
    assert torch.equal(got["weights"], tree["weights"])
    np.testing.assert_array_equal(to_arrays(got["batch"]).obs["values"], transposed, strict=True)
    assert ends[1].receive(wait=False) is None


@settings(max_examples=30, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.one_of(st.none(), st.integers(0, 50_000)), max_size=30))
def test_packets_of_any_size_stay_whole_however_sends_and_receives_interleave(ends, actions):
    sent, received = [], []
    for size in actions:
        if size is not None:
            sent.append(np.random.default_rng(len(sent)).random(size))
            ends[0].send(Packet.of("data", sent[-1]))
        elif packet := ends[1].receive(wait=False):
            received.append(packet.open())
    while packet := ends[1].receive(wait=False):
        received.append(packet.open())
    assert [each.tobytes() for each in received] == [each.tobytes() for each in sent]


def test_memory_is_used_again_once_read(ends):
    sizes = set()
    for _ in range(100):
        ends[0].send(Packet.of("data", np.zeros(100_000)))
        ends[1].receive(wait=True)
        sizes.add(os.fstat(ends[0]._outbox.descriptor).st_size)
    assert len(sizes) == 1


def test_what_would_need_pickle_is_refused_by_name():
    with pytest.raises(TreadleError, match="Cannot send result/fields/plan, a set"):
        Packet.of("result", {"fields": {"plan": {1}}})
