"""The single steps of a tensor environment, compiled for the length of one evaluation."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from engine.compiler.compilers import Function, native_program
from engine.data.columns import Columns
from engine.data.transfers import opened
from engine.envs.agents import AgentEnvs
from engine.envs.make import Envs
from engine.envs.tensor.copies import TensorCopies
from policies.core.built import BuiltPolicy
from policies.core.contract import Policy
from policies.core.group import PolicyGroup
from policies.execution.compile_plan import ROLLOUT, CompilePlan

_NAME = "evaluation"
_EAGER_STEPS = 50  # these take about as long as recording does


@contextmanager
def compiling_steps(policy: Policy | PolicyGroup, envs: Envs | AgentEnvs) -> Iterator[None]:
    """Inside, the environments step in native code if the policy's rollout may.

    Nothing is kept for the next time. So a method may change them meanwhile, and a resumed run evaluates as this does.
    """
    copies = envs.tensor_backend if isinstance(envs, Envs) else None
    if not (isinstance(policy, BuiltPolicy) and isinstance(copies, TensorCopies)):
        yield
        return
    copies.quicker_step = _CompiledStep(copies, policy.compile_plan)
    try:
        yield
    finally:
        copies.quicker_step = None


class _CompiledStep:
    def __init__(self, copies: TensorCopies, plan: CompilePlan) -> None:
        self._function: Function = copies.eager_step
        self._plan, self._calls = plan, 0
        self._may_compile = copies.device.type == plan.device.type == "cpu" and plan.allows(ROLLOUT)

    def __call__(self, given: Columns) -> Columns:
        if self._calls == _EAGER_STEPS and self._may_compile and _NAME not in self._plan.mismatches:
            guard = partial(self._plan.compiling, _NAME)
            with guard():
                given = opened(given)  # compiled code takes arrays
                self._function = native_program(self._function, given, guard, retries=False)
        self._calls += 1
        return self._function(given)
