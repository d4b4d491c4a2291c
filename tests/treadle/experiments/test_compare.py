import csv
import json
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import psutil
import pytest
from matplotlib import image

import treadle
from engine import ConfigError
from tests.platforms.needs import needs_posix
from tests.recordings import played, saved
from tests.resume.stopping import ctrl_c_in
from tests.roles.parts import alive, wait_for
from tests.treadle.cli.test_cli import treadle as command
from treadle.cli.display import comparison_table, plain_console
from treadle.experiments.comparing import compare
from treadle.experiments.trials import other_setting
from treadle.experiments.variants import check_share_environments, variants_of

SHORT = [
    "run.env_steps=60",
    "env.num_envs=1",
    "policy.collect.steps_per_env=20",
    "eval.episodes=2",
    "run.compile=false",
]


def test_the_command_gives_one_table_and_one_plot():
    done = command("compare", "a2c", "reward_model.type=none,rnd", *SHORT, "--seeds", "2", "--json")
    summary = json.loads(done.stdout)
    assert [variant["label"] for variant in summary["variants"]] == ["reward_model.type=none", "reward_model.type=rnd"]
    first, second = summary["variants"][1]["runs"]
    assert summary["variants"][1]["mean_return"] == (first["eval_return"] + second["eval_return"]) / 2
    alone = treadle.train("a2c", "reward_model.type=rnd", *SHORT, seed=1, progress=False)
    assert second["weights_sha256"] == alone.weights_sha256
    assert "reward_model.type=rnd" in done.stderr.partition("true return")[2]
    assert image.imread(summary["plot"]).std() > 0


def test_values_combine_and_brackets_keep_their_commas():
    variants = variants_of("ppo", ["policy.model.hidden_sizes=[4, 4],[8]", "seed=5", "reward_model=none, [rnd,icm]"], 2)
    assert [variant.label for variant in variants[:2]] == [
        "policy.model.hidden_sizes=[4, 4] reward_model=none",
        "policy.model.hidden_sizes=[4, 4] reward_model=[rnd,icm]",
    ]
    last = variants[-1].configs
    assert [(cfg.seed, cfg.policy.model.hidden_sizes, cfg.reward_model.type) for cfg in last] == [
        (seed, [8], ["rnd", "icm"]) for seed in (5, 6)
    ]


def test_demonstrations_go_to_the_values_that_read_them():
    source = f"data.source={saved(played(gym.make('CartPole-v1'), 1))}"
    assert ["data" in each.configs[0] for each in variants_of("ppo", ["reward_model=none,gail", source], 1)] == [0, 1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("reward_model.type=rnd", "several values"),
        ("reward_model.type=rnd,icn", "With reward_model.type=icn: .*unknown model"),
        ("reward_model.type=rnd,icm data.source=a.npz", "data.source would have no effect"),
        ("policy.gae_lambda=1,1.0", "the same config"),
        ("run.env_steps=100,000", "1_000"),
        ("seed=1,2", "--seeds"),
        ("env=CartPole-v1,Acrobot-v1 env.id=CartPole-v0,Taxi-v3", "env.id is given twice"),
        ("run.cluster=local run.collectors=0,1", "cannot be spread over one cluster"),
        (" ".join(f"a{index}=1,2" for index in range(30)), "the limit"),
    ],
)
def test_mistakes_show_before_any_run(settings, message):
    with pytest.raises(ConfigError, match=message):
        variants_of("ppo", settings.split(), 3)


def test_a_stopped_comparison_goes_on_and_a_run_that_diverges_is_shown_as_failed(capsys, said):
    def run(out, *more):
        return compare(variants_of("a2c", ["policy.learn.learning_rate=1e-3,1e30", *SHORT, *more], 1), Path(out))

    straight = run("straight")["variants"]
    with ctrl_c_in(2):
        run("stopped")
    assert any(said(f"Saved at step 40. Later, give the same command with --out {Path('stopped').resolve()} to go on"))
    assert not any(said("--resume"))
    assert run("stopped")["variants"][0]["runs"][0]["weights_sha256"] == straight[0]["runs"][0]["weights_sha256"]
    assert run("straight")["variants"] == straight
    plain_console().print(comparison_table(straight))
    assert (straight[1]["mean_return"], "failed" in capsys.readouterr().out) == (None, True)
    with pytest.raises(ConfigError, match="other settings, such as policy.gae_lambda"):
        run("straight", "policy.gae_lambda=0.5")


def test_presets_and_files_are_methods_on_each_environment():
    Path("mine.yaml").write_text("extends: dqn")
    variants = variants_of("ppo, mine.yaml", ["env=CartPole-v1,Acrobot-v1", "policy.discount_factor=0.9,1"], 1)
    assert len(variants) == 8
    last = variants[-1]
    assert (last.method, last.env) == ("mine policy.discount_factor=1", "Acrobot-v1")
    assert (last.label, last.configs[0].policy.type) == ("mine env=Acrobot-v1 policy.discount_factor=1", "dqn")
    check_share_environments(variants)
    assert [variant.method for variant in variants_of("ppo", ["env.id=CartPole-v1,Acrobot-v1"], 1)] == ["ppo", "ppo"]


def test_files_keep_their_commas_and_are_told_apart():
    for name in ("a,b.yaml", "one/run.yaml", "two/run.yaml"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(f"extends: ppo\nseed: {len(name)}\nrun.env_steps: {ord(name[0])}")
    assert len(variants_of("a,b.yaml", ["policy.gae_lambda=0,1"], 1)) == 2
    assert [each.method for each in variants_of("one/run.yaml,two/run.yaml", [], 1)] == ["one/run.yaml", "two/run.yaml"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("ppo,ppo", "each preset or file once"),
        ("ppo, dqn", "no spaces"),
        ("ppo,dqm", "With dqm: .*Did you mean 'dqn'"),
        ("ppo,dqn policy.gae_lambda=1", "With dqn: policy.gae_lambda"),
        ("ppo,dqn env.id=CartPole-v1,Pendulum-v1", "With dqn env.id=Pendulum-v1: .*Discrete"),
        ("ppo,dqn env.id=CartPole-v1,Nowhere-v0", "With ppo env.id=Nowhere-v0"),
    ],
)
def test_a_mistake_in_a_study_shows_before_its_folder_is_made(arguments, message):
    presets, *assignments = arguments.split()
    with pytest.raises(ConfigError, match=message):
        compare(variants_of(presets, assignments, 1), Path("out"))
    assert not Path("out").exists()


def test_methods_on_different_environments_cannot_be_pooled():
    with pytest.raises(ConfigError, match="ppo-cartpole does not run on Pendulum-v1"):
        check_share_environments(variants_of("ppo-cartpole,sac-pendulum", [], 1))


@needs_posix
@pytest.mark.learning  # `make test-tutorial` runs it
def test_a_study_in_two_processes_goes_on_after_a_kill_and_ends_in_figures_and_tables():
    settings = [*SHORT, "policy.learn.learning_rate=[[0, 1e-3], [100%, 0]]"]
    arguments = ["compare", "a2c,ppo", "env.id=CartPole-v1,MountainCar-v0", *settings, "eval.every=30", "--seeds", "2"]
    arguments += ["--jobs", "2", "--aggregate", "--out", "study", "--json"]
    with psutil.Popen([sys.executable, "-m", "treadle", *arguments], stderr=subprocess.DEVNULL) as first:
        wait_for(lambda: any(Path("study").glob("*/*/result.json")))
        others = first.children()
        first.kill()
    assert others
    wait_for(lambda: not alive(others))
    kept = {path: path.stat().st_mtime_ns for path in Path("study").glob("*/*/result.json")}
    assert len(kept) < 8
    summary = json.loads(command(*arguments).stdout)
    assert kept == {path: path.stat().st_mtime_ns for path in kept}
    for variant in summary["variants"]:
        alone = treadle.train(variant["method"], *settings, env=variant["env"], seed=1, progress=False)
        assert variant["runs"][1]["weights_sha256"] == alone.weights_sha256
    assert [row["statistic"] for row in summary["aggregate"]] == [
        *["interquartile mean"] * 2,
        "probability of improvement",
    ]
    assert "100%" in Path(summary["variants"][-1]["runs"][0]["run_dir"], "config.yaml").read_text()
    for name in ("returns", "aggregate"):
        assert {path.suffix for path in Path("study").glob(f"{name}.*")} == {
            ".png",
            ".svg",
            ".pdf",
            ".md",
            ".csv",
            ".tex",
        }
        assert Path(f"study/{name}.pdf").read_bytes().startswith(b"%PDF")
    first = next(csv.DictReader(Path("study/returns.csv").read_text("utf-8").splitlines()))
    assert (first["method"], float(first["mean"])) == ("a2c", summary["variants"][0]["mean_return"])


def test_a_study_that_gains_an_environment_keeps_its_runs():
    def study(envs):
        return compare(variants_of("a2c,ppo", [f"env.id={envs}", *SHORT, "eval.every=null"], 1), Path("study"))

    before = study("CartPole-v1,CartPole-v0")["variants"]
    after = study("MountainCar-v0,CartPole-v1,CartPole-v0")["variants"]
    assert [each for each in after if each["env"] != "MountainCar-v0"] == before
    assert len(list(Path("study").glob("*/seed-0"))) == 6


def test_presets_of_different_lengths_are_pointed_out(said):
    variants_of("ppo,dqn", ["run.env_steps=100,200"], 1)
    assert not any(said("differ in run.env_steps"))
    variants_of("ppo,dqn", [], 1)
    assert any(said("On CartPole-v1, the methods differ in run.env_steps: 100000 for ppo, 50000 for dqn"))


@pytest.mark.parametrize("name", ["dqn-her", "ppo-collectors"])
def test_a_run_of_the_first_release_is_known_again(name):
    run_dir = Path(__file__).parents[2] / "resume" / "format-1" / name
    moved = "policy.model.compile=null"  # as the same command gives today
    assert other_setting(treadle.load_config(run_dir / "config.yaml", moved), run_dir) is None
    assert "eval.env.kwargs.a" in other_setting(
        treadle.load_config(run_dir / "config.yaml", "eval.env.kwargs.a=1"), run_dir
    )
