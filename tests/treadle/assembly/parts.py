"""A user's parts."""

import math
from typing import Literal

import torch

from engine import Role, Scheduled, replace_columns, stage, value_at
from middleware import (
    ContextExchanger,
    ModelExchanger,
    StepCollector,
    data_pusher,
    metrics_logger,
    postprocessor,
    replay_sampler,
    trainer,
    update_loop,
)
from policies import PPOPolicy

HANDED = []


@stage(roles=[Role.LEARNER], reads=["train_data"], writes=["train_data"])
def jitter(scale: float = 0.1):
    def add_noise(ctx):
        if (batch := ctx.train_data) is not None:
            ctx.train_data = replace_columns(batch, obs=batch.obs + scale * torch.randn_like(batch.obs))

    return add_noise


@stage(roles=[Role.LEARNER])
class Counter:
    def __init__(self, step: int = 1, shape: tuple[int, int] = (1, 1), mode: Literal["a", "b"] = "a", loose=0.5):
        self.count, self.step = 0, step
        HANDED.append((step, shape, mode, loose))

    def __call__(self, ctx):
        self.count += self.step
        ctx.log("count", self.count)

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def report(ctx, name: str = "steps"):
    ctx.log(name, ctx.env_step)


@stage(roles=[Role.LEARNER])
def wants_all(cfg, policy, envs, eval_envs, buffer_, observation_space, action_space, dataset=None):
    HANDED.append(locals())
    return report


@stage(roles=[Role.LEARNER])
def wants_data(dataset):
    return lambda ctx: ctx.log("episodes", len(dataset.returns))


@stage(roles=[Role.LEARNER])
def wants_replay(policy, buffer_):
    HANDED.append((policy, buffer_))
    return lambda ctx: ctx.log("rows", len(buffer_))


def needs_a_size(size):
    return report


def odd(items: int = 1, until: int = math.inf, rate: Scheduled = 1.0, dtype: torch.dtype = torch.float32):
    return lambda ctx: ctx.log("rate", items * value_at(rate, ctx.env_step))


def refuses():
    raise ValueError("no")


def logging_itself(cfg, policy, envs):
    return [*pipeline(cfg, policy, envs), metrics_logger(cfg)]


def gives_nothing():
    return None


def pipeline(cfg, policy, envs):
    collecting = [ModelExchanger(policy), StepCollector(cfg, policy, envs), ContextExchanger()]
    return [*collecting, postprocessor(cfg, policy), trainer(cfg, policy)]


def replaying(cfg, policy, envs, buffer_, loops: int = 1):
    updates = [update_loop(cfg, replay_sampler(cfg, buffer_), trainer(cfg, policy)) for _ in range(loops)]
    collecting = [ModelExchanger(policy), StepCollector(cfg, policy, envs), ContextExchanger()]
    return [*collecting, data_pusher(cfg, buffer_), *updates]


def untrainable(cfg, policy, envs):
    return [trainer(cfg, policy)]


Counting = PPOPolicy.with_updates("Counting", recipe=pipeline, stages={"count": {"type": Counter, "before": "trainer"}})
