"""Linear bandits: LinUCB (Li 2010) and Thompson sampling (Agrawal and Goyal 2013)."""

from functools import partial
from typing import Any, cast

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from engine.data.columns import Columns
from engine.errors import ConfigError
from policies.bandits.ridge import ITEM, RidgeModels, context_space, has_items
from policies.bandits.settings import BanditSettings
from policies.core.builder import build_policy
from policies.core.built import BuiltPolicy
from policies.core.unused import refuse_unused


class UpperBounds(RidgeModels):
    def scores(self, features: Tensor, alpha: Any, rng: np.random.Generator) -> Tensor:
        mean, whitened = self.estimate(features)
        return mean + alpha * whitened.norm(dim=2)


class PosteriorDraws(RidgeModels):
    def scores(self, features: Tensor, alpha: Any, rng: np.random.Generator) -> Tensor:
        """Each row draws theta + alpha * W'z once for each model, so items that share a model share the draw."""
        mean, whitened = self.estimate(features)
        noise = torch.from_numpy(rng.standard_normal((len(features), *self.moment.shape))).to(mean.device)
        return mean + alpha * (whitened * noise).sum(2)


def arms_or_items(policy: BuiltPolicy[BanditSettings]) -> None:
    name, observations, actions = type(policy).__name__, policy.observation_space, policy.action_space
    if not isinstance(actions, spaces.Discrete):
        raise ConfigError(f"{name} chooses one arm, so it needs a Discrete action space, but this one is {actions}.")
    if has_items(observations):
        items = cast(spaces.Dict, observations)[ITEM]
        if not (isinstance(items, spaces.Box | spaces.MultiBinary) and items.shape[:-1] == (actions.n,)):
            raise ConfigError(
                f"{name} needs the observation's `{ITEM}` to be a Box of shape ({actions.n}, features), with a row for "
                f"each action, but it is {items}."
            )
    if not has_items(observations) or context_space(observations) is None:
        refuse_unused(policy, ["cross_features"], f"does not observe both an `{ITEM}` and something to cross it with")


def _arms(policy: BuiltPolicy[BanditSettings]) -> spaces.Discrete:
    return cast(spaces.Discrete, policy.action_space)


def ridge_models(kind: type[RidgeModels], policy: BuiltPolicy[BanditSettings]) -> nn.Module:
    return kind(policy.observation_space, int(_arms(policy).n), policy.cfg.ridge, policy.cfg.cross_features)


def act_untraced(policy: BuiltPolicy[BanditSettings]) -> None:
    if not isinstance(policy.model, RidgeModels):
        raise ConfigError(f"{type(policy).__name__} is a linear model, and takes no network. Leave `model` out.")
    policy.compile_plan.compiles_acting = False  # a trace would freeze the draws
    policy.compile_plan.compiles = False


def best_scoring(policy: BuiltPolicy[BanditSettings], step: Columns) -> dict[str, Tensor]:
    model, scores = policy.model, None
    obs = model.here(step.obs)
    if step.explore:
        scores = model.scores(model.features(obs), model.here(step.exploration["alpha"]), policy.rng)
    return {"action": policy.distribution(obs, scores).mode().to(policy.device)}


def add_rewards(policy: BuiltPolicy[BanditSettings], batch: Columns) -> dict[str, Tensor]:
    batch = policy.model.here(batch)
    features, actions = policy.model.features(batch.obs), batch.action.long() - int(_arms(policy).start)
    chosen = torch.arange(len(actions), device=actions.device), actions
    error = policy.model.estimate(features)[0][chosen] - batch.reward
    policy.model.add(actions, features[chosen], batch.reward)
    return {"squared_error": error.square().mean()}


LinUCBPolicy = build_policy(
    "LinUCBPolicy",
    settings=BanditSettings,
    validate_spaces=arms_or_items,
    make_model=partial(ridge_models, UpperBounds),
    after_init=act_untraced,
    action_sampler_fn=best_scoring,
    update_fn=add_rewards,
    compile=True,
)
LinTSPolicy = LinUCBPolicy.with_updates("LinTSPolicy", make_model=partial(ridge_models, PosteriorDraws), compile=True)
