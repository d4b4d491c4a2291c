"""Collectors compute the gradients of their own rollouts: A3C and networked PG."""

from engine import ConfigError, Envs, Middleware
from middleware import ContextExchanger, ModelExchanger, gradient_applier, gradient_worker
from policies import Policy
from treadle import Config
from treadle.recipes.common import collector_for, normalizing, rewarding


def gradients(cfg: Config, policy: Policy, envs: Envs) -> list[Middleware]:
    return [*local_gradients(cfg, policy, envs), *normalizing(policy), gradient_applier(policy)]


def local_gradients(cfg: Config, policy: Policy, envs: Envs) -> list[Middleware]:
    """It leaves `ctx.gradients` for a stage that the algorithm adds."""
    collecting: list[Middleware] = [ModelExchanger(policy), collector_for(cfg, policy, envs)]
    estimator = rewarding(cfg, policy, envs)
    if estimator and cfg.run.collectors:
        raise ConfigError(
            f"reward_model: {type(policy).__name__}'s collectors send gradients, so the learner has no rewards "
            "to change. Use a2c or impala, or set run.collectors=0."
        )
    return [*collecting, *estimator, gradient_worker(policy), ContextExchanger()]
