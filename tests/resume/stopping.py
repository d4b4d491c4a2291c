"""Runs that stop and go on."""

import signal
from contextlib import contextmanager

import pytest

import treadle
from engine import Task
from tests.recordings import cheap_enhancer, demonstrations_for, is_offline, recorded_for
from tests.roles.parts import rows_of


def small(preset):
    """Settings under which a run is short, stops in mid-episode, evaluates on the way, and wraps its replay."""
    if is_offline(preset):
        settings = ["run.compile=false", "run.env_steps=14", "run.log_every=3", "eval.every=5", "eval.episodes=2"]
        return [*recorded_for(preset), *settings, "policy.learn.batch_size=20"]
    cfg = treadle.load_config(preset)
    settings = ["run.compile=false", "run.collectors=0", "env.num_envs=2"]
    settings += ["policy.collect.steps_per_env=13"] * ("steps_per_env" in cfg.policy.collect)
    settings += [
        "run.env_steps=420",
        "run.log_every=70",
        "eval.every=150",
        "eval.episodes=2",
        *demonstrations_for(preset),
    ]
    if "replay" in cfg:
        settings += ["replay.size=150", "policy.learn.warmup_steps=60", "policy.learn.updates_per_step=0.15"]
        settings += ["policy.learn.target_period=90"] * (cfg.policy.type != "crossq")
    if cfg.policy.learn.get("batch_size"):
        settings += ["policy.learn.batch_size=20"]
    if cfg.policy.learn.get("epochs", 1) > 2:
        settings += ["policy.learn.epochs=2"]
    return [*settings, *cheap_enhancer(preset)]


@contextmanager
def ctrl_c_in(iteration):
    """Ctrl-C comes as this iteration of the run begins, and must end the block."""
    usual = Task._iteration

    def interrupted(task):
        if task.ctx.total_step + 1 == iteration:
            signal.raise_signal(signal.SIGINT)
        usual(task)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(Task, "_iteration", interrupted)
        yield


def train_with_stops(stops, *settings, **overrides):
    for stop in stops:
        with ctrl_c_in(stop):
            if stop == stops[0]:
                treadle.train(*settings, out="stopped", progress=False, **overrides)
            else:
                resume("stopped")
    return resume("stopped")


def resume(folder, *settings, **overrides):
    return treadle.train(*settings, resume=folder, progress=False, **overrides)


def untimed_rows(run_dir):
    timed = ("seconds", "steps_per_second", "roles/")
    return [{name: value for name, value in row.items() if not name.startswith(timed)} for row in rows_of(run_dir)]


def assert_stops_change_nothing(*settings, stops=(1, 4, 7), **overrides):
    straight = treadle.train(*settings, progress=False, **overrides)
    stopped = train_with_stops(stops, *settings, **overrides)
    assert stopped.weights_sha256 == straight.weights_sha256
    assert untimed_rows(stopped.run_dir) == untimed_rows(straight.run_dir)
    assert stopped.updates > 3
