import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path

import treadle
from treadle.experiments import mirror

SHORT = ("env.num_envs=1", "eval.episodes=1", "run.compile=false", "run.keep_checkpoints=1", "run.log_every=10")


def contents(folder):
    return mirror.Watcher(Path(folder)).changes().written


def test_a_copy_can_be_resumed_wherever_its_update_is_cut_off(monkeypatch):
    treadle.train("dqn", *SHORT, "run.env_steps=20", out="there", progress=False)
    watcher = mirror.Watcher(Path("there"))
    mirror.apply(watcher.changes(), Path("early"))
    assert watcher.changes() == ({}, set())
    treadle.train(None, "run.env_steps=40", resume="there", progress=False)
    Path("there/result.json").write_text("{}")
    changes, write, left = watcher.changes(), mirror.write_whole, [0]
    assert changes.removed

    def failing(path, payload):
        if not left[0]:
            raise KeyboardInterrupt
        left[0] -= 1
        write(path, payload)

    monkeypatch.setattr(mirror, "write_whole", failing)
    for writes in count():
        left[0] = writes
        with suppress(KeyboardInterrupt):
            mirror.apply(changes, here := shutil.copytree("early", Path(f"here-{writes}")))
            break
        assert not (here / "result.json").exists()
        assert treadle.train(None, "run.env_steps=44", resume=here, progress=False).env_steps == 44
    assert writes == len(changes.written)
    assert contents(here) == contents("there")
    assert len(list(here.glob("checkpoints/iteration-*"))) == 1
