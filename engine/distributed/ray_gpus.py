"""Keeping Ray from giving away the lead learner's GPU. The lead is no actor, so Ray does not know that it has one."""

import os
from time import monotonic
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

_PATIENCE = 30.0  # seconds; a holder that has no GPU by then is waiting for another job's


def reserve_gpu(index: int) -> list[Any]:
    """Idle actors that hold this process's `cuda:index` for as long as they live.

    Ray cannot be asked for a particular GPU. So an actor takes each one of this node, and the others are let go.
    """

    class Holder:  # local, so that Ray sends the class itself and its process imports nothing
        def gpu(self) -> str:
            return str(ray.get_gpu_ids()[0])

    node = ray.get_runtime_context().get_node_id()
    count = next(each["Resources"].get("GPU", 0) for each in ray.nodes() if each["NodeID"] == node)
    here = NodeAffinitySchedulingStrategy(node, soft=False)
    holder: Any = ray.remote(Holder).options(num_cpus=0, num_gpus=1, scheduling_strategy=here)
    unsure = {(actor := holder.remote()).gpu.remote(): actor for _ in range(int(count))}
    own, waiting, deadline = _id_of(index), list(unsure), monotonic() + _PATIENCE
    kept, others = list[Any](), list[Any]()
    while waiting and not kept and monotonic() < deadline:
        answers, waiting = ray.wait(waiting, timeout=max(deadline - monotonic(), 0))
        for answer in answers:
            if (gpu := ray.get(answer)) == own:
                kept.append(unsure.pop(answer))
            elif gpu.isdigit() == own.isdigit():  # a number and a UUID may name the same GPU
                others.append(unsure.pop(answer))
    for actor in [*others, *(unsure.values() if kept else ())]:
        ray.kill(actor)
    return kept or list(unsure.values())


def _id_of(index: int) -> str:
    """The name that the machine has for a GPU, where this process may see only some."""
    visible = [each.strip() for each in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if each.strip()]
    return visible[index] if index < len(visible) else str(index)
