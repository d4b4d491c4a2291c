"""IMPALA and APPO must learn from actors whose weights are not the learner's."""

from collections import deque
from functools import partial

import pytest
import torch

from engine import make_envs, task
from middleware import (
    StepCollector,
    batch_accumulator,
    interaction_evaluator,
    postprocessor,
    termination_checker,
    trainer,
)
from policies.losses.vtrace import vtrace
from policies.on_policy import impala
from tests.learning.checks import check
from tests.learning.tasks import Fork, Point
from treadle import load_config
from treadle.config.algorithms import policy_class

pytestmark = pytest.mark.learning


def learners_return(preset, seed, *assignments, lag, **overrides):
    """The actor is a second copy, `lag` updates behind. With None it keeps its first weights, which are uniform."""
    alone = ("run.compile=false", "run.collectors=0", "eval.every=null")
    cfg = load_config(preset, *alone, *assignments, seed=seed, **overrides)
    with task.start(cfg) as running:
        envs = make_envs(cfg)
        actor, learner = (policy_class(cfg)(envs.observation_space, envs.action_space, cfg.policy) for _ in range(2))
        versions = deque()

        def send_old_weights(ctx):
            versions.append((learner.updates, learner.get_weights()))
            while versions and versions[0][0] <= learner.updates - lag:
                actor.set_weights(versions.popleft()[1])

        if lag is not None:
            task.use(send_old_weights)
        task.use(StepCollector(cfg, actor, envs))
        task.use(postprocessor(cfg, learner))
        task.use(batch_accumulator(cfg))
        task.use(trainer(cfg, learner))
        task.use(interaction_evaluator(cfg, learner, make_envs(cfg, evaluation=True)))
        task.use(termination_checker(max_env_step=cfg.run.env_steps))
        task.run()
    return running.ctx.eval_value


def with_vtrace(replacement, measure, seed):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(impala, "vtrace", replacement)
        return measure(seed)


def uncorrected(*columns, **settings):
    *others, ratio = columns
    return vtrace(*others, torch.ones_like(ratio), **settings)


def shuffled(*columns, **settings):
    advantage, target = vtrace(*columns, **settings)
    order = torch.randperm(len(advantage), generator=torch.Generator().manual_seed(0))
    return advantage[order] - advantage.mean(), target  # the mean alone would say how the batch went


def fork_return(preset, seed):
    settings = ("run.env_steps=20_000", "policy.collect.steps_per_env=10", "policy.learn.batch_size=100")
    return learners_return(preset, seed, *settings, lag=None, env=Fork)


@pytest.mark.parametrize("preset", ["impala", "appo"])
def test_vtrace_learns_past_actors_that_stay_uniform(preset):
    measure = partial(fork_return, preset)
    check(measure, lambda value: value >= 0.9, ablation=partial(with_vtrace, uncorrected, measure))


def cartpole_return(seed):
    return learners_return("appo", seed, "run.env_steps=150_000", lag=4)


def test_appo_balances_with_actors_four_updates_behind():
    check(cartpole_return, lambda value: value >= 200, ablation=partial(with_vtrace, shuffled, cartpole_return))


def point_return(preset, seed):
    settings = ("run.env_steps=40_000", "policy.discount_factor=0.9", "policy.learn.learning_rate=1e-3")
    batches = ("policy.collect.steps_per_env=20", "policy.learn.batch_size=200", "eval.episodes=100")
    return learners_return(preset, seed, *settings, *batches, lag=4, env=Point)


@pytest.mark.parametrize("preset", ["impala", "appo"])
def test_continuous_actions_with_actors_four_updates_behind(preset):
    measure = partial(point_return, preset)
    check(measure, lambda value: value >= -5, ablation=partial(with_vtrace, shuffled, measure))
