"""A model and its optimiser in shared memory, which processes update without a lock (Hogwild; Recht 2011)."""

import torch

from engine.compiler.foreach import foreach
from engine.distributed.shared_memory import Memory, lay_out
from policies.core.built import BuiltPolicy
from policies.core.contract import Gradients, Policy
from policies.execution.optimizers import Optimizer


class SharedModel:
    """The optimiser's state is the shared one. The policy's weights stay its own, steady while it acts.

    Without an `offset`, this puts the policy's present state in `memory`. With one, it takes what is there.
    """

    def __init__(self, policy: Policy, memory: Memory, offset: int | None = None) -> None:
        assert isinstance(policy, BuiltPolicy)  # as `can_hold` has found
        self._policy = policy
        self._weights = [*policy.model.parameters(), *policy.model.buffers()]
        self._moments = [tensor for optimizer in policy.optimizers.values() for tensor in optimizer.tensors()]
        tensors = [*self._weights, *self._moments]
        starts = lay_out([tensor.nbytes for tensor in tensors])
        self.offset = memory.extend(starts[-1]) if offset is None else offset
        block = torch.from_numpy(memory.view(self.offset, starts[-1]))
        shared = [
            block[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            for tensor, start in zip(tensors, starts, strict=False)
        ]
        for tensor, view in zip(tensors, shared, strict=True) if offset is None else ():
            view.copy_(tensor.detach())
        self._shared_weights = shared[: len(self._weights)]
        _point(self._moments, shared[len(self._weights) :])

    @staticmethod
    def can_hold(policy: Policy) -> bool:
        if not (isinstance(policy, BuiltPolicy) and policy.optimizers and policy.device.type == "cpu"):
            return False
        return all(isinstance(each, Optimizer) for each in policy.optimizers.values())

    @torch.no_grad()
    def pull(self) -> None:
        """Copy the shared weights into the policy."""
        foreach("copy_", self._weights, self._shared_weights)

    def apply(self, gradients: Gradients) -> None:
        """Step the shared weights."""
        own = [tensor.data for tensor in self._weights]
        _point(self._weights, self._shared_weights)
        try:
            self._policy.apply_gradients(gradients)
        finally:
            _point(self._weights, own)

    def release(self) -> None:
        """Leave the policy with a copy, so that it does not keep the shared memory alive."""
        _point(self._moments, [tensor.clone() for tensor in self._moments])
        self._shared_weights = []


def _point(tensors: list[torch.Tensor], memories: list[torch.Tensor]) -> None:
    for tensor, memory in zip(tensors, memories, strict=True):
        tensor.data = memory
