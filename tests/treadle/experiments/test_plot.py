import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from engine import ConfigError
from treadle.cli.commands import app
from treadle.experiments.curves import curve
from treadle.experiments.groups import find_runs, grouped


def made_run(name, points=((10, 1), (20, 2)), config="", ending="\n"):
    folder = Path(name).resolve()
    folder.mkdir(parents=True)
    lines = [json.dumps({"env_step": step, "eval/return": value}) for step, value in points]
    (folder / "metrics.jsonl").write_text("\n".join(lines) + ending)
    (folder / "config.yaml").write_text(config or "seed: 0")
    return folder


def plot(*arguments):
    return CliRunner().invoke(app, ["plot", *map(str, arguments)], catch_exceptions=False).stdout


def test_runs_are_joined_over_steps_and_a_half_written_line_is_passed_over():
    runs = [made_run("a", [(10, 1), (30, 5)], ending='\n{"env_st'), made_run("b", [(10, 0), (20, 2)], ending="")]
    steps, middle, low, high, count = curve(runs)
    assert (steps.tolist(), middle.tolist(), count) == ([10, 20, 30], [0.5, 2.5, 3.5], 2)
    assert (low.tolist(), high.tolist()) == ([0, 2, 2], [1, 3, 5])  # a quarter of resamples draw one run twice


def test_the_interval_narrows_with_more_seeds():
    values = np.random.default_rng(0).normal(size=40)
    runs = [made_run(f"run{index}", [(1, value)]) for index, value in enumerate(values)]
    widths = [(found.high - found.low).item() for found in (curve(runs[:10]), curve(runs))]
    assert widths[0] > widths[1] == pytest.approx(2 * 1.96 * 1.09 * values.std() / 40**0.5, rel=0.3)


def test_runs_are_grouped_and_named_by_what_differs():
    for kind, extra in (("none", ""), ("rnd", ", weight: 1, learning_rate: 2")):
        for seed in range(2):
            made_run(
                f"all/{kind}/{seed}", config=f"seed: {seed}\nrun: {{name: x}}\nreward_model: {{type: {kind}{extra}}}"
            )
    groups = grouped(find_runs([Path("all"), Path("all/rnd/0")]))[""]
    assert {label: len(runs) for label, runs in groups.items()} == {
        "reward_model.type=none": 2,
        "reward_model.type=rnd": 2,
    }


@pytest.mark.parametrize(
    ("values", "labels"),
    [
        ([0.00123456789, 0.99999], ["0.001235", "0.99999"]),
        ([0.123411111, 0.123422222], ["0.12341", "0.12342"]),
        ([[0, 1.23456789e-05], "v1.23456789"], ["[0, 1.235e-05]", "v1.23456789"]),
    ],
)
def test_labels_round_long_floats_as_far_as_they_stay_apart(values, labels):
    configs = [json.dumps({"run": {"name": "x"}, "rate": value}) for value in values]
    runs = [made_run(str(index), config=config) for index, config in enumerate(configs)]
    assert list(grouped(runs)[""]) == [f"rate={label}" for label in labels]


@pytest.mark.parametrize("name", [r"$\nonsense$", "_hidden", "[red]x", "a\x1b[2Jb"])
def test_a_runs_name_stays_text(name):
    run = made_run("run", config=json.dumps({"run": {"name": name}}))
    shown = name.replace("\x1b", r"\x1b")
    assert f"{shown}, 1 run: ends at 2" in plot(run, "--terminal", "--out", "new/curves.svg")
    assert f"{shown}, 1 run" in Path("new/curves.svg").read_text()


@pytest.mark.filterwarnings("error")
def test_many_long_and_foreign_labels_draw_without_warnings(said):
    for index in range(25):
        made_run(f"all/{index}", config=json.dumps({"run": {"name": f"{index} 日本語 {'long ' * 30}"}}))
    plot("all")
    assert any(said("An .svg keeps them"))


@pytest.mark.parametrize(("seeds", "expected"), [((0, 0), {"a": 1, "b": 1}), ((0, 1), {"b": 2})])
def test_two_names_on_one_seed_are_not_repeats(seeds, expected):
    runs = [
        made_run(name, config=f"seed: {seed}\nrun: {{name: {name}}}") for name, seed in zip("ab", seeds, strict=True)
    ]
    assert {label: len(members) for label, members in grouped(runs)[""].items()} == expected


def test_values_that_are_not_finite_are_passed_over():
    assert curve([made_run("run", [(10, 1), (20, float("nan")), (30, "n/a")])]).steps.tolist() == [10]


def test_another_programs_metrics_are_refused():
    (made_run("run") / "metrics.jsonl").write_text('{"step": 1, "eval/return": 2}\n')
    with pytest.raises(ConfigError, match="env_step"):
        plot("run")


def test_the_picture_goes_into_the_run_folder():
    plot(run := made_run("run"))
    assert (run / "curves.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run --metric eval/retrun", "eval/return"),
        ("run --out a.doc", ".png, .svg, .pdf"),
        ("nowhere", "not a run folder"),
    ],
)
def test_mistakes_are_named(arguments, message):
    made_run("run")
    with pytest.raises(ConfigError, match=message):
        plot(*arguments.split())


def test_a_curve_takes_less_memory_than_its_metrics_file():
    metrics = made_run("long") / "metrics.jsonl"
    others = {f"train/name_{index}": 0.123456789 for index in range(15)}
    metrics.write_text(
        "".join(json.dumps({"env_step": step, "eval/return": 1.5, **others}) + "\n" for step in range(4000))
    )
    curve([made_run("short")], "eval/return")  # which imports what NumPy loads on first use
    tracemalloc.start()
    try:
        found, (_, peak) = curve([metrics.parent], "eval/return"), tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert set(found.middle) == {1.5}
    assert peak < metrics.stat().st_size


def test_a_learned_return_gets_a_panel_under_the_true_one():
    made_run("all/plain")
    with (made_run("all/taught", config="reward_model: {type: gail}") / "metrics.jsonl").open("a") as file:
        file.write(json.dumps({"env_step": 30, "reward/gail/return": 77, "collect/return": 5}))
    true, learned = plot("all", "--terminal", "--out", "both.svg").split("Learned return (gail):")
    assert ("ends at 2 " in true and "ends at 5 " in true, "ends at 77 " in learned, "no data" in learned) == (
        True,
        True,
        True,
    )
    assert all(title in Path("both.svg").read_text() for title in ("True return in training", "Learned return (gail)"))
    assert "Learned" not in plot("all/plain", "--terminal")
