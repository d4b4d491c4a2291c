"""An environment's process does not outlive its run, however the run ends."""

import os
import signal
from pathlib import Path

import numpy as np
import psutil
import pytest
from gymnasium.vector import AsyncVectorEnv
from gymnasium.wrappers.vector import RecordEpisodeStatistics

from engine import make_envs, task
from tests.engine.envs.stuck import Stuck, Untidy
from tests.helpers import config
from tests.platforms.needs import needs_linux
from tests.roles.forking import CONTEXT
from tests.roles.parts import alive, wait_for


def step_for_ever(whose):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with task.start(cfg := config("dqn", f"env.subprocess={whose == 'treadle'}")):
        envs = make_envs(cfg, env=Stuck if whose == "treadle" else RecordEpisodeStatistics(AsyncVectorEnv([Stuck])))
        envs.reset()
        envs.step(np.zeros(1, int))


@needs_linux
@pytest.mark.parametrize(("whose", "blow"), [("treadle", "SIGKILL"), ("user", "SIGKILL"), ("user", "SIGINT")])
def test_a_stuck_environment_and_its_simulator_end_with_the_run(workers, whose, blow):
    run = CONTEXT.Process(target=step_for_ever, args=(whose,))
    run.start()
    family = [psutil.Process(run.pid)]
    try:
        wait_for(lambda: len(list(Path().glob("stuck-*"))) == 2)
        family += family[0].children(recursive=True)
        assert {f"stuck-{each.pid}" for each in family} > {path.name for path in Path().glob("stuck-*")}
        os.kill(run.pid, signal.Signals[blow])
        wait_for(lambda: not alive(family), seconds=60)
    finally:
        for process in alive(family):
            process.kill()
        run.join()


@needs_linux
def test_a_simulator_ends_with_a_run_that_ends_well():
    with task.start(cfg := config("dqn", "env.subprocess=true", "env.num_envs=1")):
        envs = make_envs(cfg, env=Untidy)
        envs.reset()
        envs.step(np.zeros(1, int))
        (simulator,) = (psutil.Process(int(path.name.partition("-")[2])) for path in Path().glob("simulator-*"))
    try:
        wait_for(lambda: not alive([simulator]), seconds=60)
    finally:
        for process in alive([simulator]):
            process.kill()
