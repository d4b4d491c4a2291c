"""A closed terminal, or a pipe that nobody reads any more, costs a run none of its steps."""

import os
import signal

import pytest

import treadle
from engine import task
from middleware.monitor import progress
from tests.platforms.needs import needs_linux
from tests.resume.stopping import resume, small
from tests.resume.test_faults import saved_step
from tests.roles.forking import CONTEXT

pytestmark = needs_linux
PG = ("pg", *small("pg"), "run.log_every=1")


def run_that_loses_its_output(to, sighup):
    signal.signal(signal.SIGHUP, signal.SIG_IGN if sighup == "ignored" else signal.SIG_DFL)
    os.environ["TERM"] = "xterm"
    reader, writer = os.openpty() if to == "terminal" else os.pipe()
    os.dup2(writer, 1)
    os.dup2(writer, 2)
    progress._SECONDS_BETWEEN_DRAWS = 0

    def lose_it(row):
        if task.ctx.total_step == 1:
            os.close(reader)
            if sighup:
                signal.raise_signal(signal.SIGHUP)
            if sighup == "heard":
                print("the user's own line", flush=True)

    treadle.train(*PG, out="run", on_metrics=lose_it)


@pytest.mark.parametrize("to", ["terminal", "pipe"])
@pytest.mark.parametrize(("sighup", "code"), [("heard", 129), ("ignored", 0), (None, 0)])
def test_sighup_saves_and_without_it_the_run_goes_on(workers, to, sighup, code):
    process = CONTEXT.Process(target=run_that_loses_its_output, args=(to, sighup))
    process.start()
    process.join()
    assert process.exitcode == code
    assert 0 < saved_step() < 420 if code else saved_step() >= 420
    if code:
        assert resume("run").weights_sha256 == treadle.train(*PG, progress=False).weights_sha256


def test_a_programs_own_handler_of_sighup_is_left_to_it():
    heard = []
    before = signal.signal(signal.SIGHUP, lambda *_: heard.append(task.ctx.total_step))
    try:
        result = treadle.train(*PG, progress=False, on_metrics=lambda row: signal.raise_signal(signal.SIGHUP))
    finally:
        signal.signal(signal.SIGHUP, before)
    assert result.env_steps >= 420
    assert len(heard) > 1
