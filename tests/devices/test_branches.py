"""The order that a graph's branches keep. The stand-in does each step at once, so it could not show a race."""

from itertools import combinations

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from engine.compiler import branches
from engine.compiler.branches import Place, Schedule
from policies import DQNPolicy
from tests.policies.batches import THREE, VECTOR, random_batch


def placed(steps, streams):
    schedule, places = Schedule(streams), []
    for reads, writes in steps:
        places.append(schedule.place(reads, writes))
        schedule.add(reads, writes)
    return places


def test_two_readers_run_side_by_side_and_a_writer_waits_for_both():
    steps = [(set(), {1}), ({1}, {2}), ({1}, {3}), (set(), {1})]
    assert placed(steps, 4) == [Place(0, []), Place(0, []), Place(1, [0]), Place(1, [1])]


memories = st.sets(st.integers(0, 7), max_size=3)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.tuples(memories, memories), max_size=25), st.integers(1, 4))
def test_steps_that_share_memory_keep_their_order_unless_both_only_read(steps, streams):
    places, before = placed(steps, streams), []
    for step, place in enumerate(places):
        direct = [*place.after, *(earlier for earlier in range(step) if places[earlier].stream == place.stream)]
        before.append(set(direct).union(*(before[earlier] for earlier in direct)))
    for (first, (reads, writes)), (second, (later_reads, later_writes)) in combinations(enumerate(steps), 2):
        if writes & (later_reads | later_writes) or reads & later_writes:
            assert first in before[second]


def test_what_an_operation_writes_is_known_also_where_torch_does_not_say():
    aten, (a, b, c) = torch.ops.aten, torch.zeros(3, 2)

    def written(operation, *args, **kwargs):
        return [id(each) for each in branches.tensors_in(branches._written(operation, args, kwargs))]

    assert written(aten.add.Tensor, a, b) == []
    assert written(aten.add.out, a, b, out=c) == [id(c)]
    assert written(aten._foreach_lerp_.Scalar, [a, b], [c, c], 0.1) == [id(a), id(b)]
    assert id(b) in written(aten.native_batch_norm.default, a, None, None, b, c, True, 0.1, 1e-5)


class Own(nn.Linear):
    def forward(self, obs):
        return super().forward(obs)


def test_only_built_in_code_is_captured_in_branches(graph_device, monkeypatch):
    made, batch = [], random_batch(DQNPolicy(VECTOR, THREE, compile=False))
    monkeypatch.setattr(branches, "Schedule", lambda streams: made.append(1) or Schedule(streams))
    for model in (None, Own(3, 3)):
        policy = DQNPolicy(VECTOR, THREE, model=model, device=graph_device, compile=True)
        for _ in range(4):
            policy.learn_on_batch(batch)
        assert made == [1]
