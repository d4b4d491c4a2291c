"""Kills, signals, full disks, damage and NaNs lose no more than the steps since the last checkpoint."""

import errno
import json
import os
import pickle
import random
import shutil
import signal
import subprocess
import time
from pathlib import Path

import gymnasium as gym
import psutil
import pytest
import torch

import treadle
from engine import ConfigError, NonFiniteError, Task, TreadleError, checkpoint, task
from engine.checkpoint import store
from policies import PGPolicy
from tests.resume.stopping import ctrl_c_in, resume, small, untimed_rows
from tests.roles.forking import CONTEXT
from tests.roles.parts import TREADLE, wait_for

DQN = ("dqn", *small("dqn"))
# Its observations are stored in blocks, and it spends most of its time saving.
SAVING = (*DQN, "replay.size=5000", "env.frame_stack=4", "replay.prioritized=true", "replay.beta=0.5", "eval.every=300")


def train(*settings, **overrides):
    return treadle.train(*settings, progress=False, **overrides)


def saved_step(folder="run"):
    found = sorted(Path(folder, "checkpoints").glob("iteration-*"))
    return checkpoint.load(found[-1])["counters"]["env_step"] if found else 0


def endless_run(started):
    prepare = Task._prepare
    Task._prepare = lambda task: (prepare(task), started.send(True))
    if Path("run/config.yaml").exists():
        resume("run")
    train(*SAVING, "run.env_steps=1e9", "run.checkpoint_every=1", "run.keep_checkpoints=2", out="run")


def test_fifty_kills_at_random_moments_lose_nothing(workers):
    chance, steps = random.Random(0), [0]
    for kill in range(50):
        started, theirs = CONTEXT.Pipe()
        process = CONTEXT.Process(target=endless_run, args=(theirs,))
        process.start()
        theirs.close()
        if kill % 5:  # the others come as it starts and loads
            started.recv()
            wait_for(lambda: saved_names() != [] and (kill % 2 or saved_names() != before), pause=0.002)  # noqa: B023
        time.sleep(chance.uniform(0, 0.06))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        before = saved_names()
        steps.append(saved_step())
    assert steps == sorted(steps)
    assert len(set(steps)) > 15
    length = f"run.env_steps={steps[-1] + 100}"
    survivor, straight = resume("run", length), train(*SAVING, length)
    assert survivor.weights_sha256 == straight.weights_sha256
    assert untimed_rows("run") == untimed_rows(straight.run_dir)
    assert [path.name for path in Path("run/checkpoints").rglob(".*")] == []


def saved_names():
    return sorted(path.name for path in Path("run/checkpoints").glob("iteration-*"))


def test_sigterm_saves_and_the_command_line_goes_on(workers):
    """The signal goes to every process, as from a scheduler."""
    children = ("run.collectors=1", "run.lockstep=true", "env.subprocess=true", "env.num_envs=1")
    arguments = [TREADLE, "train", *DQN, *children, "run.env_steps=1e9", "--out", "é run"]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_for(lambda: Path("é run/metrics.jsonl").exists() and Path("é run/metrics.jsonl").stat().st_size)
            with pytest.raises(ConfigError, match="Another run is using"):
                resume("é run")
        finally:
            for each in [process, *psutil.Process(process.pid).children(recursive=True)]:
                each.terminate()
        said = process.stderr.read()
    assert (process.returncode, "Traceback" in said) == (143, False), said
    assert f"treadle train --resume '{Path.cwd()}/é run'" in said
    length = f"run.env_steps={saved_step('é run') + 50}"
    again = [TREADLE, "train", "--resume", "é run", length, "--json"]
    done = subprocess.run(again, capture_output=True, text=True)
    assert (
        json.loads(done.stdout)["weights_sha256"]
        == train(*DQN, *children, "env.subprocess=false", length).weights_sha256
    )


def test_a_second_ctrl_c_stops_at_once_and_saves_no_half_iteration():
    def impatient(ctx):
        if ctx.total_step == 2:
            for _ in range(2):
                signal.raise_signal(signal.SIGINT)
                time.sleep(0.3)
        ctx.env_step += 1

    handler = signal.getsignal(signal.SIGINT)
    with task.start({"run": {"checkpoint_every": 1}}, out="run"), pytest.raises(KeyboardInterrupt):
        task.use(impatient).run()
    assert (saved_step(), signal.getsignal(signal.SIGINT)) == (2, handler)


def test_checkpoints_come_by_the_clock_too_and_only_the_last_few_stay():
    train(*DQN, "run.checkpoint_seconds=1e-9", "run.keep_checkpoints=3", out="run")
    assert [int(name[-3:]) for name in saved_names()] == [15, 16, 17]


def test_the_best_weights_are_kept_across_a_resume():
    class Fading(gym.Wrapper):
        """Evaluations pay the most at the second."""

        def __init__(self):
            super().__init__(gym.make("CartPole-v1", max_episode_steps=5))

        def step(self, action):
            obs, _, *rest = super().step(action)
            return obs, -abs(task.ctx.env_step - 312), *rest

    with ctrl_c_in(13):
        train(*DQN, "run.checkpoint_every=312", env=Fading, out="run")
    final = resume("run")
    best, at_312 = treadle.load("run", best=True), treadle.load("run/checkpoints/iteration-0000000012")
    hashes = [checkpoint.weights_sha256(agent.policy.get_weights()) for agent in (best, at_312)]
    assert hashes[0] == hashes[1] != final.weights_sha256
    with pytest.raises(ConfigError, match="policy alone"):
        resume(checkpoint.best(Path("run")))


@pytest.mark.parametrize("syncs_that_work", [40, 41, 42, 43, 44])
def test_a_full_disk_leaves_the_previous_checkpoint_whole(syncs_that_work, monkeypatch):
    calls = iter(range(10**6))

    def fsync(descriptor):
        if next(calls) >= syncs_that_work:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(TreadleError, match="No space.*last good checkpoint is"):  # noqa: PT012
        patch.setattr(os, "fsync", fsync)
        train(*SAVING, "run.checkpoint_every=1", "run.env_steps=260", out="run")
    assert 0 < saved_step() < 260
    assert resume("run").weights_sha256 == train(*SAVING, "run.env_steps=260").weights_sha256


def test_a_checkpoint_that_cannot_be_read_for_a_moment_keeps_its_blocks(monkeypatch):
    train(*SAVING, "run.env_steps=130", out="run")
    blocks = set(Path("run/checkpoints/blocks").iterdir())

    def too_many_files(path):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    monkeypatch.setattr(Path, "read_bytes", too_many_files)
    store.prune(Path("run"), keep=5)
    assert set(Path("run/checkpoints/blocks").iterdir()) == blocks != set()


def test_a_folder_that_lost_its_checkpoints_keeps_its_metrics():
    train(*DQN, "run.env_steps=200", out="run")
    metrics = Path("run/metrics.jsonl").read_text()
    shutil.rmtree("run/checkpoints")
    resume("run", "run.env_steps=26")
    assert Path("run/checkpoints/set-aside-1-metrics.jsonl").read_text() == metrics


def test_weights_are_not_loaded_into_a_network_that_the_config_has_changed():
    config = Path(train(*DQN, "run.env_steps=26").run_dir, "config.yaml")
    config.write_text(config.read_text().replace("relu", "tanh"))
    with pytest.raises(ConfigError, match="policy.model.activation cannot change"):
        treadle.load(config.parent)


def flip_a_digit(payload):
    return payload.replace(b'"env_step": 260', b'"env_step": 261')


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("iteration-*/state.json", flip_a_digit),
        ("iteration-*/state.json", lambda payload: payload[:100]),
        ("iteration-*/state.json", lambda payload: pickle.dumps({"harmless": 1})),
        ("iteration-*/tensors.safetensors", lambda payload: payload[:-1] + bytes([payload[-1] ^ 1])),
        ("iteration-*/tensors.safetensors", lambda payload: pickle.dumps({"harmless": 1})),
        ("blocks/*", lambda payload: pickle.dumps({"harmless": 1})),
    ],
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_offered(pattern, damage, monkeypatch):
    whole = train(*SAVING, "run.checkpoint_every=130", "run.env_steps=260", out="run")
    newest = max(Path("run/checkpoints").glob(pattern), key=lambda path: path.stat().st_mtime_ns)
    newest.write_bytes(damage(newest.read_bytes()))
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    with monkeypatch.context() as patch:
        for name in ("pickle.load", "pickle.loads", "pickle.Unpickler", "torch.load"):
            patch.setattr(name, lambda *args, **kwargs: pytest.fail("it unpickled"))
        with pytest.raises(TreadleError, match=r"0010 is damaged.*The one before it is \S+0005:"):
            resume("run")
    assert {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()} == before
    assert resume("run/checkpoints/iteration-0000000005").weights_sha256 == whole.weights_sha256
    assert resume("run").weights_sha256 == whole.weights_sha256


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ({"prepare_batch_fn": lambda policy, batch: {"obs": batch.obs / (policy.updates < 3)}}, "loss is nan"),
        ({"gradients_fn": lambda policy, found: [each / (policy.updates < 3) for each in found]}, "weight .* is NaN"),
    ],
)
def test_a_nan_in_training_stops_the_run_and_keeps_the_last_good_checkpoint(hooks, message):
    with pytest.raises(NonFiniteError, match=f"{message}.* update 4.*last good checkpoint is .*0003"):
        train("pg", *small("pg"), "run.checkpoint_every=1", policy=PGPolicy.with_updates(**hooks), out="run")
    assert all(map(torch.all, map(torch.isfinite, treadle.load("run").policy.get_weights().values())))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["seed=1"], "seed cannot change"),
        (["policy.discount_factor=0.5"], "policy.discount_factor cannot change"),
        (["policy.model.hidden_sizes=[3]"], "policy.model.hidden_sizes cannot change"),
        (["replay.size=999"], "replay.size cannot change"),
        (["reward_model.type=rnd"], "reward_model.* cannot change"),
        (["env.id=Acrobot-v1"], "observation_space is now"),
        (["ppo"], "take 'ppo' out"),
    ],
)
def test_a_change_that_saved_state_would_override_is_refused(arguments, message):
    train(*DQN, "run.env_steps=50", out="run")
    config = Path("run/config.yaml").read_text()
    with pytest.raises(TreadleError, match=message):
        resume("run", *arguments)
    assert Path("run/config.yaml").read_text() == config


def test_a_run_is_never_overwritten_or_mistaken_for_another():
    train(*DQN, "run.env_steps=50", out="run")
    with pytest.raises(ConfigError, match="already holds files.*--resume"):
        train(*DQN, out="run")
    with pytest.raises(ConfigError, match="takes no `out`"):
        resume("run", out="other")
    with pytest.raises(ConfigError, match="not a run folder"):
        resume("nowhere")
    with task.start(resume="run"), pytest.raises(TreadleError, match="another pipeline: nothing here takes its"):
        task.use(lambda ctx: None).run(max_step=1)
