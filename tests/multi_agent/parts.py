"""Running a multi-agent pipeline for a few iterations, and keeping what it made."""

from contextlib import contextmanager
from types import SimpleNamespace

import treadle
from engine import Task, make_agent_envs
from engine.data.batch import to_arrays
from middleware import StepCollector, for_policy
from policies import PolicyGroup
from treadle.config.algorithms import named_policy

PLAIN = ["env.type=pettingzoo", "env.num_envs=1", "run.collectors=0", "run.compile=false", "agents.mapping=separate"]


def config(algorithm, env, *assignments, steps=4, **overrides):
    own = [f"policy.collect.steps_per_env={steps}", "policy.discount_factor=0.5", "eval.episodes=2"]
    return treadle.load_config(algorithm, *PLAIN, *own, *assignments, env=env, **overrides)


@contextmanager
def collecting(cfg):
    """A task with a collector. `keep(name, field, *stages)` gives a list that fills with one policy's values."""
    with Task().start(cfg) as task:
        envs = make_agent_envs(cfg)
        policies = PolicyGroup(envs, cfg, named_policy)
        task.use(StepCollector(cfg, policies, envs))

        def keep(name, field="trajectories", *stages):
            kept = []

            def record(ctx):
                kept.append(None if getattr(ctx, field) is None else to_arrays(getattr(ctx, field)))

            task.use(for_policy(policies, name, *stages, record))
            return kept

        yield SimpleNamespace(task=task, envs=envs, policies=policies, keep=keep)


def valid(fragment, column, stream=0):
    return fragment[column][fragment.valid[:, stream], stream].ravel().tolist()
