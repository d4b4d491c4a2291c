"""From folders of runs on several environments to figures, tables and data frames."""

import csv
import json
import re
from pathlib import Path

import pytest

import treadle
from engine import ConfigError
from tests.treadle.experiments.test_plot import made_run, plot
from treadle.experiments.groups import find_runs, grouped

FINALS = {("ppo", "A"): [60, 100], ("ppo", "B"): [-900, -500], ("dqn", "A"): [20, 60], ("dqn", "B"): [-100, -300]}
STARTS = {"A": 0, "B": -1100}
HOSTILE = ["=1+1", "a|b*c* <i>_d_", r"50% & $x^2$ \input{y}", "[1]--2"]


def finished_run(folder, final, start=0, **config):
    run = made_run(folder, [(10, start)], json.dumps(config))
    with (run / "metrics.jsonl").open("a") as file:
        file.write(json.dumps({"env_step": 20, "final/return": final}) + "\n")
    return run


@pytest.fixture
def study():
    """Each method is tuned, and named, for each environment."""
    for rate, ((kind, env), finals) in enumerate(FINALS.items()):
        config = {"env": {"id": env}, "policy": {"type": kind, "rate": rate}, "run": {"name": f"{kind}-{env}"}}
        for seed, final in enumerate(finals):
            finished_run(f"all/{rate}/{seed}", final, STARTS[env], seed=seed, **config)
    return Path("all")


def table(*arguments):
    plot(*arguments, "--out", "table.csv")
    return list(csv.DictReader(Path("table.csv").read_text("utf-8").splitlines()))


def test_a_method_has_one_label_on_all_environments(study):
    found = grouped(find_runs([study]))
    assert {env: list(methods) for env, methods in found.items()} == {
        env: ["policy.type=ppo", "policy.type=dqn"] for env in "AB"
    }
    assert list(grouped(find_runs([study / "0", study / "2"]))["A"]) == ["ppo-A", "dqn-A"]


def test_each_environment_has_a_panel_and_each_method_a_colour(study):
    plot(study, "--out", "figure.svg")
    panels = Path("figure.svg").read_text("utf-8").partition('id="legend')[0].split('id="axes_')[1:]
    assert [re.findall(r">([AB])</text>", panel) for panel in panels] == [["A"], ["B"]]
    assert [re.findall(r"stroke: (#[1-f]\w+)", panel) for panel in panels] == [["#1f77b4", "#ff7f0e"]] * 2
    assert ["−" in panel for panel in panels] == [False, True]  # noqa: RUF001 (they share no axis)
    first, second = plot(study, "--terminal").split("\nB:")
    assert ("ends at 80 " in first, "ends at -700 " in second) == (True, True)


def test_the_table_by_hand(study):
    assert table(study)[2] == {
        "env": "B",
        "method": "policy.type=ppo",
        "runs": "2",
        "finished": "2",
        "mean": "-700.0",
        "std": str(80_000**0.5),
    }
    plot(study, "--out", "table.md")
    assert "| policy.type=dqn | 40.0 ± 28.3 | -200 ± 141 |" in Path("table.md").read_text("utf-8")
    plot(study, "--out", "table.tex")
    assert r"policy.type=dqn & 40.0 $\pm$ 28.3 & $-$200 $\pm$ 141 \\" in Path("table.tex").read_text("utf-8")


def test_the_aggregate_by_hand(study, said):
    """Normalised, ppo has 0.6, 1, 0.2 and 0.6, and dqn 0.2, 0.6, 1 and 0.8."""
    rows = table(study, "--aggregate")
    assert [float(row["value"]) for row in rows] == pytest.approx([0.6, 0.7, (0.125 + 1) / 2])
    assert (rows[2]["method"], rows[2]["over"]) == ("policy.type=dqn", "policy.type=ppo")
    assert any(said("too narrow"))
    assert "0.700" in plot(study, "--aggregate", "--out", "figure.pdf")
    assert b"/Type3" not in Path("figure.pdf").read_bytes()


def test_reference_scores_set_the_scale(study):
    Path("scores.yaml").write_bytes("\ufeffA: [0, 2e2]\r\nB: [-1_000, 0]\r\nmy.envs:C: [0, 1]\r\n".encode())
    rows = table(study, "--aggregate", "--reference", "scores.yaml")
    assert [float(row["value"]) for row in rows[:2]] == pytest.approx([0.4, 0.5])


@pytest.mark.parametrize(
    ("text", "flag", "message"),
    [
        ("A: [0, 1]", "--aggregate", "no scores for B"),
        ("A: [1, 0]\nB: [0, 1]", "--aggregate", "the lower first"),
        ("A: 5\nB: [0, 1]", "--aggregate", r"A should be \[LOW, HIGH\]"),
        ("A: [0, 1]\nB: [0, 1]", "--terminal", "scale of --aggregate"),
    ],
)
def test_reference_scores_that_cannot_be_used(study, text, flag, message):
    Path("scores.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        plot(study, flag, "--reference", "scores.yaml")


def test_an_aggregate_leaves_nothing_out(study):
    with pytest.raises(ConfigError, match="policy.type=dqn has 2 on A, 1 on B"):
        plot(*(study / name for name in ("0", "1", "2", "3/0")), "--aggregate")
    with (study / "3/1/metrics.jsonl").open("a") as file:  # it was resumed, and is training again
        file.write('{"env_step": 30, "eval/return": -100}\n')
    with pytest.raises(ConfigError, match="has none"):
        plot(study, "--aggregate")
    assert [table(study)[3][name] for name in ("finished", "mean")] == ["1", ""]
    assert table(study, "--metric", "env_step")[3]["finished"] == "1"
    plot(study, "--out", "curves.svg")
    assert "dqn, 2 runs (1 failed or unfinished)" in Path("curves.svg").read_text("utf-8")


def test_one_run_of_one_method_has_an_aggregate_without_an_interval():
    finished_run("run", 5, seed=0)
    assert [(row["value"], row["low"]) for row in table("run", "--aggregate")] == [("1.0", "")]
    plot("run", "--aggregate")
    assert Path("run/scores.png").exists()


def test_names_stay_text_in_every_format():
    for index, name in enumerate(HOSTILE):
        finished_run(f"all/{index}", 1, run={"name": name}, env={"id": "@e\n$"}, rate=index)
    assert [(row["env"], row["method"]) for row in table("all")[:2]] == [(r"'@e\n$", "'=1+1"), (r"'@e\n$", HOSTILE[1])]
    for suffix in ("md", "tex", "svg"):
        plot("all", "--out", f"out.{suffix}", *["--aggregate"] * (suffix == "svg"))
    assert r"| a\|b\*c\* \<i\>\_d\_ | 1 |" in Path("out.md").read_text("utf-8")
    assert Path("out.tex").read_text("utf-8").splitlines()[8:10] == [
        r"50\% \& \$x\textasciicircum{}2\$ \textbackslash{}input\{y\} & 1 \\",
        r"{[}1{]}-{}-2 & 1 \\",
    ]
    assert r"(3) 50% &amp; $x^2$ \input{y}, 1 run" in Path("out.svg").read_text("utf-8")


def test_a_folder_becomes_a_data_frame(study):
    frame = treadle.read_runs("all")
    assert list(frame.columns[:4]) == ["env", "method", "seed", "run_dir"]
    assert list(frame.columns[4:]) == [
        "policy.type",
        "policy.rate",
        "run.name",
        "env_step",
        "eval/return",
        "final/return",
    ]
    assert len(frame) == 16
    finals = frame.dropna(subset="final/return").groupby(["policy.type", "env"])["final/return"].apply(list)
    assert finals.to_dict() == FINALS
    assert len(treadle.read_runs(study / "0/0", study / "1")) == 6


def test_a_run_that_has_logged_nothing_adds_no_rows():
    made_run("all/new", [], "sizes: [8]")
    assert len(treadle.read_runs("all")) == 0
    made_run("all/old", config="sizes: [4, 4]")
    assert treadle.read_runs("all").groupby("sizes").size().to_dict() == {"[4, 4]": 2}


def test_a_run_from_before_a_setting_existed_had_its_default():
    for seed, (env, model) in enumerate([({}, {}), ({"frame_padding": "first"}, {"share_encoder": True})]):
        finished_run(f"all/{seed}", 1, seed=seed, env={"id": "A", **env}, policy={"type": "ppo", "model": model})
    finished_run("all/2", 1, seed=2, env={"id": "A", "frame_padding": "zeros"}, policy={"type": "ppo"})
    assert sorted(map(len, grouped(find_runs([Path("all")]))["A"].values())) == [1, 2]


def test_the_first_releases_defaults_count_as_todays():
    finished_run("all/0", 1, seed=0, policy={"model": {"compile": False}})
    finished_run("all/1", 1, seed=1, policy={"model": {"compile": None}}, eval={"deterministic": True})
    assert [row["runs"] for row in table("all")] == ["2"]


def test_what_evaluation_measures_tells_methods_apart_and_a_repeated_seed_is_pointed_out(said):
    for index, (deterministic, episodes) in enumerate([(True, 5), (True, 9), (False, 5)]):
        finished_run(
            f"all/{index}", 1, seed=0, run={"name": "x"}, eval={"deterministic": deterministic, "episodes": episodes}
        )
    assert [(row["method"], row["runs"]) for row in table("all")] == [
        ("eval.deterministic=true", "2"),
        ("eval.deterministic=false", "1"),
    ]
    assert sum(said("have one seed and config")) == 1


def test_the_algorithm_is_named_first_and_unequal_lengths_are_pointed_out(said):
    for index, kind in enumerate(["ppo", "ppo", "a2c"]):
        finished_run(f"all/{index}", 1, policy={"type": kind, "a": index}, run={"name": "x", "env_steps": 20 + index})
    assert table("all")[2]["method"] == "policy.type=a2c policy.a=2"
    assert any(said("differ in run.env_steps"))


def test_a_run_with_no_environment_ends_at_its_last_step():
    for steps in (20, 30):
        made_run(f"all/{steps}", config=json.dumps({"env": {"id": None}, "run": {"env_steps": steps}}))
    rows = table("all", "--metric", "env_step")
    assert [row["mean"] for row in rows] == ["20.0", ""]
