"""Starting a run from another's weights."""

from collections.abc import Mapping
from typing import Any

from engine import checkpoint
from engine.checkpoint.run_folder import locate
from engine.config.agent_settings import policy_settings
from engine.config.schema import setting
from engine.errors import ConfigError, TreadleError
from engine.runner.context import Context
from engine.runner.declaration import Middleware
from engine.runner.roles import Role
from engine.runner.stage import stage
from engine.runner.task import task
from policies.core.contract import Policy
from policies.core.group import PolicyGroup, saved_policies
from policies.core.warm_start import take_weights


class _WarmStarter:
    def __init__(self, source: str, policy: Policy | PolicyGroup) -> None:
        self._source, self._policy = source, policy

    def on_new_run(self, ctx: Context) -> None:
        try:
            folder, chosen = locate(self._source)
            saved = checkpoint.load(chosen or checkpoint.latest(folder))
        except TreadleError as error:
            raise ConfigError(f"run.init_from: {error}") from None
        if "policy" not in saved["parts"]:
            raise ConfigError(f"run.init_from: {self._source} holds no policy. Give a run that trained one.")
        state, cfg = saved["parts"]["policy"], saved["config"] or {}
        theirs = saved_policies(state)
        for name, policy in self._policy.items() if isinstance(self._policy, PolicyGroup) else [("", self._policy)]:
            match = next(iter(theirs)) if len(theirs) == 1 else name
            if theirs and match not in theirs:
                raise ConfigError(
                    f"run.init_from: {self._source} has the policies {', '.join(theirs)}. Give this run the same "
                    "agents.mapping, or start from a run with one policy."
                )
            take_weights(policy, theirs.get(match, state), {"policy": policy_settings(cfg, match)}, self._source)

    def __call__(self, ctx: Context) -> None:
        """Its work is done before the first step."""


@stage(roles=[Role.LEARNER])
def warm_starter(cfg: Mapping[str, Any], policy: Policy | PolicyGroup) -> Middleware:
    """Give a new run's policy those weights of the run in `run.init_from` that fit. A resumed run keeps its own."""
    source = setting(cfg, "run.init_from", None)
    return task.void() if source is None else _WarmStarter(source, policy)
