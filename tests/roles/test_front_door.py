import json
import subprocess
from itertools import filterfalse
from pathlib import Path

import gymnasium as gym
import pytest
import torch

import treadle
from engine import ConfigError, TreadleError, WiringError, task
from engine.checkpoint import weights_sha256
from policies import PGPolicy
from tests.helpers import Counter
from tests.recordings import demonstrations_for, few_updates, is_offline, recorded_for, steps_for
from tests.roles.parts import TREADLE, rows_of, train
from treadle.config.presets import presets

SCRIPT = """
import sys
from engine import task
from treadle import load_config
from treadle.training import use_recipe

def main():
    cfg = load_config("ppo-cartpole", "run.compile=false", "policy.learn.epochs=1", *sys.argv[1:])
    with task.start(cfg):
        use_recipe(cfg)
        task.run()
        print("after the run", task.ctx.env_step)

if __name__ == "__main__":
    main()
"""


@pytest.mark.parametrize("preset", list(filter(is_offline, presets())))
def test_an_offline_preset_refuses_collectors(preset):
    with pytest.raises(ConfigError, match="run.collectors would have no effect"):
        train(preset, *recorded_for(preset), "run.collectors=2")


def test_an_offline_run_shares_its_updates_and_evaluates_elsewhere():
    settings = (*recorded_for("marwil"), "run.env_steps=6", "eval.every=3", "policy.normalize.observations=true")
    alone, shared = train("marwil", *settings), train("marwil", *settings, "run.learners=2", "run.evaluators=1")
    weights = [treadle.load(result.run_dir).policy.get_weights() for result in (alone, shared)]
    torch.testing.assert_close(*weights)
    assert shared.eval_return > 0


@pytest.mark.parametrize("preset", list(filterfalse(is_offline, presets())))
def test_every_preset_runs_with_two_collectors(preset):
    own = f"run.env_steps={steps_for(preset)}", *demonstrations_for(preset), *few_updates(preset)
    result = train(preset, "run.collectors=2", *own)
    assert result.env_steps >= steps_for(preset)
    assert result.updates > 0
    assert weights_sha256(treadle.load(result.run_dir).policy.get_weights()) == result.weights_sha256
    assert list(Path("runs").iterdir()) == [Path(result.run_dir).relative_to(Path.cwd())]
    logged = {name: value for row in rows_of(result.run_dir) for name, value in row.items()}
    assert {"policy_lag", "roles/learner-0/updates_per_second", "roles/learner-0/waiting"} <= logged.keys()


@pytest.mark.parametrize("settings", [["ppo-rnd-lock"], ["apex-dqn", "run.lockstep=true"]])
def test_lockstep_runs_repeat_bit_for_bit(settings):
    first, again = (train(*settings, "run.collectors=2", "run.env_steps=2000") for _ in range(2))
    assert first.weights_sha256 == again.weights_sha256
    assert first.updates > 10
    if settings[0] == "apex-dqn":
        last = rows_of(first.run_dir)[0]
        assert [last[f"roles/collector-{index}/epsilon"] for index in (0, 1)] == pytest.approx([0.7, 0.7**8])


def test_a_script_runs_in_roles_with_one_display_and_one_run_folder(tmp_path):
    Path("my script.py").write_text(SCRIPT)
    options = ["--collectors", "2", "--evaluators", "1", "--out", "here"]
    settings = ["run.env_steps=1e9", "eval.every=20000", "eval.stop_value=0"]
    done = subprocess.run([TREADLE, "run", "my script.py", *options, "--", *settings], capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("after the run")) == (0, 1), done.stderr
    assert {path.name for path in tmp_path.iterdir()} - {"__pycache__"} == {"my script.py", "here"}
    assert treadle.load_config("here/config.yaml").run.collectors == 2
    logged = {name: value for row in rows_of("here") for name, value in row.items()}
    assert 20_000 <= logged["eval/env_step"] <= logged["env_step"]  # the evaluator's stop_value ended it
    assert logged["final/return"] > 8
    for name in ("learner-0", "evaluator-0", "collector-0", "collector-1"):
        assert logged[f"roles/{name}/steps_per_second"] >= 0
        assert 0 <= logged[f"roles/{name}/waiting"] <= 1


def test_the_command_line_shows_each_role():
    arguments = ["train", "dqn", "run.collectors=1", "run.env_steps=2500", "run.compile=false", "--json"]
    done = subprocess.run([TREADLE, *arguments], capture_output=True, text=True)
    assert json.loads(done.stdout)["updates"] == 1500  # the update ratio holds
    for text in (" lag ", "updates/s, waits", "collector-0", "StepCollector (in each collector)"):
        assert text in done.stderr


def test_what_only_this_process_knows_reaches_the_others(said):
    class Chatty(Counter):
        def step(self, action):
            from engine.notices import log

            log.warning("said in a collector")
            return super().step(action)

    gym.register("Chatty-v0", Chatty, disable_env_checker=True)
    mine = PGPolicy.with_updates("Mine", defaults={"learn": {"extra": 0.5}}, stats_fn=lambda policy, batch: {})
    try:
        result = train("pg", "run.collectors=1", "run.evaluators=1", "run.env_steps=10", env="Chatty-v0", policy=mine)
    finally:
        del gym.registry["Chatty-v0"]
    assert (result.eval_return, sum(said("said in a collector"))) == (3, 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x = 1", r"has no main\(\)"),
        ("def main(): pass", "No task was run"),
        (SCRIPT + "main()", "starts a task as it is imported"),
        (SCRIPT.replace("use_recipe(cfg)", "task.use(print)"), r"Put a ContextExchanger\(\) after the collector"),
        (SCRIPT.replace("use_recipe(cfg)", "task.add_role('collector')"), "take add_role out"),
    ],
)
def test_a_script_that_cannot_run_in_roles_is_told_why(text, message):
    Path("script.py").write_text(text)
    with pytest.raises(TreadleError, match=message):
        treadle.run("script.py", collectors=1)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ("run.collectors=2 run.lockstep=false", WiringError, "PPOPolicy trains only on data from its present weights"),
        ("run.collectors=2 run.queue=5", WiringError, "Unset run.queue"),
        ("run.cluster=local", ConfigError, "run.cluster has no effect"),
        ("run.evaluators=1 run.lockstep=true", ConfigError, "run.lockstep has no effect"),
        ("run.evaluators=2", ConfigError, "run.evaluators"),
        ("run.collectors=-1", ConfigError, "run.collectors"),
    ],
)
def test_role_settings_take_effect_or_are_refused(settings, error, message):
    with pytest.raises(error, match=message):
        train("ppo", *settings.split())


def test_a_config_with_collectors_needs_a_launcher():
    from treadle.training import use_recipe

    cfg = treadle.load_config("apex-dqn")
    with task.start(cfg), pytest.raises(ConfigError, match="treadle run SCRIPT"):  # noqa: PT012
        use_recipe(cfg)
        task.run()
