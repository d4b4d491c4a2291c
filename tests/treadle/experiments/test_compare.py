import json
from pathlib import Path

import gymnasium as gym
import pytest
from matplotlib import image

import treadle
from engine import ConfigError
from tests.recordings import played, saved
from tests.resume.stopping import ctrl_c_in
from tests.treadle.cli.test_cli import treadle as command
from treadle.cli.display import comparison_table, plain_console
from treadle.experiments.comparing import compare
from treadle.experiments.variants import variants_of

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
    with pytest.raises(ConfigError, match="other settings"):
        run("straight", "policy.gae_lambda=0.5")
