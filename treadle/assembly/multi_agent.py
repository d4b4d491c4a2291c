"""One collector for all agents, and for each policy the rest of the recipe that it has with a single agent."""

from collections.abc import Callable

from engine.runner.declaration import Middleware, name_of
from engine.runner.stage import leaving_out
from middleware import ContextExchanger, ModelExchanger, StepCollector, diagnostics_logger, episode_joiner, for_policy
from treadle.assembly.building import recipe_stages
from treadle.assembly.supplies import Supplies

_EXCHANGER = "ContextExchanger"
_SHARED = ("ModelExchanger", "StepCollector", "EpisodeCollector", _EXCHANGER)


def multi_agent_stages(supplies: Callable[[str | None], Supplies]) -> list[Middleware]:
    cfg, policies, envs = (supplies(None)[name] for name in ("cfg", "policies", "envs"))
    collecting: list[Middleware] = [ModelExchanger(policies), StepCollector(cfg, policies, envs)]
    learning: list[Middleware] = [ContextExchanger()]
    for name, policy in policies.items():
        with leaving_out(_SHARED):
            stages = recipe_stages(supplies(name))
        split = max((index for index, each in enumerate(stages) if name_of(each) == _EXCHANGER), default=0)
        joining = [episode_joiner()] if policy.trains_on == "episodes" else []
        measuring = diagnostics_logger(supplies(name)["cfg"], policy)
        for shared, half in ((collecting, stages[:split]), (learning, [*stages[split:], measuring])):
            if own := [each for each in half if name_of(each) not in _SHARED]:
                shared.append(for_policy(policies, name, *joining, *own))
                joining = []
    return [*collecting, *learning]
