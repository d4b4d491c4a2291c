import os
import re
import signal
import subprocess
import time
from pathlib import Path

import pytest

import treadle
from engine import ConfigError, WorkerError, checkpoint, task
from tests.platforms.needs import needs_linux
from tests.roles.parts import ROOT, TREADLE, Faulty, alive, command, hang, rows_of, shared_memory, train, wait_for
from treadle.training import use_recipe

LOCKSTEP = ("ppo-cartpole", "run.env_steps=1024", "policy.learn.epochs=1")
ENDLESS = ("train", "ppo-cartpole", "run.env_steps=1e9", "run.compile=false", "eval.every=null")


def faulty(**kwargs):
    return {"id": Faulty, "kwargs": kwargs}


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("kill", r"was killed"),
        ("mid-message", r"was killed"),
        ("raise", r"raised RuntimeError: the simulator exploded"),
        ("hang", r"made no step for 5 s"),
    ],
)
def test_a_failed_collector_is_restarted_and_the_run_finishes(fault, reason, caplog):
    result = train(*LOCKSTEP, "run.collectors=2", "run.timeout=5", env=faulty(fault=fault))
    (line,) = [message for message in caplog.messages if "Restarting" in message]
    assert re.match(rf"collector-1 \(process \d+\) {reason}.*Restarting it \(1 of 3\)", line)
    assert (result.env_steps, result.updates) == (1024, 4)  # in lockstep, so with a rollout of its in each iteration


def test_other_collectors_go_on_while_one_hangs(caplog):
    result = train("dqn", "run.collectors=2", "run.env_steps=1100", "run.timeout=5", env=faulty(fault="hang"))
    assert result.updates == 100
    assert not any("roles/collector-1/steps_per_second" in row for row in rows_of(result.run_dir))
    assert any("collector-1" in message and "made no step" in message for message in caplog.messages)


def test_a_slow_rollout_is_no_hang(said):
    def slow():
        env = Faulty()
        env.step = lambda action, step=env.step: time.sleep(0.1 if os.getpid() != lead else 0) or step(action)
        return env

    lead = os.getpid()
    settings = ("env.num_envs=1", "policy.collect.steps_per_env=50", "run.env_steps=50", "run.timeout=3")
    assert train(*LOCKSTEP, *settings, "run.collectors=1", env=slow).train_seconds > 5
    assert not any(said("Restarting"))


def test_a_collector_that_keeps_failing_ends_the_run_with_its_traceback():
    fault = ("env.id=tests.roles.parts:Faulty", "env.kwargs={fault: raise, lives: 9, victims: [collector-0]}")
    arguments = [TREADLE, "train", *LOCKSTEP, *fault, "run.collectors=1", "run.restarts=1"]
    done = subprocess.run(arguments, capture_output=True, text=True, env={**os.environ, "PYTHONPATH": str(ROOT)})
    assert (done.returncode, done.stderr.count("Restarting"), done.stderr.count("Traceback")) == (1, 1, 1)
    assert re.search(r"Error: collector-0 .*in explode.*RuntimeError: the simulator exploded", done.stderr, re.DOTALL)


def test_the_learner_fails_when_every_collector_is_dead_for_good():
    everyone = faulty(fault="kill", victims=["collector-0", "collector-1"])
    with pytest.raises(WorkerError, match=r"collector-\d .* was killed.*0 restarts"):
        train("dqn", "run.collectors=2", "run.restarts=0", env=everyone)


@pytest.mark.parametrize("victims", [["collector-1"], ["collector-0", "collector-1"]])
def test_the_learner_saves_when_a_collector_fails_for_good(victims):
    """Each has one environment, and fails in its third rollout."""
    settings = (*LOCKSTEP, "run.collectors=2", "run.restarts=0", "env.num_envs=1", "run.env_steps=256")
    with pytest.raises(WorkerError, match=r"0 restarts.*The last good checkpoint is \S+iteration-0+2\."):
        train(*settings, env=faulty(fault="raise", victims=victims, step=70), out="run")
    assert checkpoint.load(checkpoint.latest(Path("run")))["counters"]["env_step"] == 128
    result = treadle.train(resume="run", progress=False)
    assert (result.env_steps, result.updates) == (256, 4)


def test_failures_in_a_row_count_however_long_each_takes(monkeypatch):
    monkeypatch.setattr("engine.distributed.supervisor.FAILURES_COUNT_FOR", 0)
    with pytest.raises(WorkerError, match="had its 1 restarts"):
        train(*LOCKSTEP, "run.collectors=2", "run.restarts=1", env=faulty(fault="kill", lives=3))


def test_a_further_learner_that_hangs_between_updates_ends_the_run():
    def main():
        with task.start({"run": {"timeout": 2}}):
            task.use(lambda ctx: task.router.node_id and ctx.total_step == 3 and hang()).run()

    with pytest.raises(WorkerError, match="learner-1 .* made no step for 2 s"):
        treadle.run(main, learners=2)


def test_a_collectors_state_that_cannot_be_saved_is_refused_at_the_start():
    def main():
        with task.start(cfg := treadle.load_config(*LOCKSTEP)):
            policy = use_recipe(cfg, progress=False)
            if task.router.node_id:
                policy.state_dict = lambda: {1, 2}
            task.run()

    with pytest.raises(ConfigError, match="In collector-0: Cannot save state/parts/policy, a set"):
        treadle.run(main, collectors=1)


def test_an_environment_that_cannot_be_built_is_not_tried_again(said):
    with pytest.raises(WorkerError, match=r"(?s)collector-0 failed as it started.*no licence for the simulator"):
        train(*LOCKSTEP, "run.collectors=1", env=faulty(fault="build", victims=["collector-0"]))
    assert not any(said("Restarting"))


def test_a_mistake_found_in_a_worker_is_reported_as_one():
    def misshapen():
        env = Faulty()
        if task.router.node_id:  # or the lead would find it first, as it tries its evaluation environment
            env.step = lambda action: ([0.0], 0.0, False, False, {})
        return env

    with pytest.raises(ConfigError, match=r"In collector-0: An observation has shape \(1,\)"):
        train(*LOCKSTEP, "run.collectors=1", env=misshapen)


def test_a_failed_evaluator_is_restarted_for_the_final_evaluation(said):
    result = train(*LOCKSTEP, "run.evaluators=1", env=faulty(fault="kill", victims=["evaluator-0"]))
    assert sum(said("evaluator-0")) == 1
    assert result.eval_return >= 8  # the shortest that CartPole's episodes get


@needs_linux
@pytest.mark.parametrize("blow", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_the_lead_by_five_seconds(blow):
    """One collector is stuck in native code, and each has a process for its environment."""
    stuck = ("env.id=tests.roles.parts:Faulty", "env.kwargs={fault: hang}")
    roles = ("run.collectors=2", *(stuck if blow == signal.SIGKILL else ["env.subprocess=true"]))
    files = set(Path("/dev/shm").iterdir())
    with command("train", "dqn", *ENDLESS[2:], *roles) as lead:
        assert len(lead.family) >= 3
        assert shared_memory(lead.pid)
        os.killpg(lead.pid, blow)  # as a terminal does
        wait_for(lambda: not alive(lead.family), seconds=5)
        assert lead.wait() != 0
    assert "Traceback" not in Path("stderr").read_text()
    wait_for(lambda: set(Path("/dev/shm").iterdir()) <= files, seconds=30)  # other tests may be using it


def test_a_dead_learner_ends_the_run_at_once():
    with command(*ENDLESS, "run.collectors=1", "run.learners=2") as lead:
        _, learner, _ = sorted(lead.family, key=lambda each: (each.create_time(), each.pid))
        learner.kill()
        wait_for(lambda: not alive(lead.family), seconds=5)
        assert lead.wait() == 1
    assert f"learner-1 (process {learner.pid}) was killed" in Path("stderr").read_text()


@needs_linux
def test_a_worker_that_is_ended_by_force_leaves_no_semaphore():
    with command("train", "dqn", *ENDLESS[2:], "run.collectors=1", "env.subprocess=true") as lead:
        mapped = {each.path for process in lead.family for each in process.memory_maps()}
        semaphores = [Path(path) for path in mapped if path.startswith("/dev/shm/sem.mp-")]
        assert semaphores
        lead.family[0].children()[0].suspend()
        lead.send_signal(signal.SIGINT)
        lead.wait(60)
    assert [path for path in semaphores if path.exists()] == []
