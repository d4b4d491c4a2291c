"""`log.to`. W&B and MLflow work offline here, in the test's own folder."""

import json
import random
import shutil
import sys
from pathlib import Path

import pytest

import treadle
from engine import ConfigError
from tests.resume.stopping import ctrl_c_in, resume
from tests.roles.parts import rows_of
from treadle.assembly.pipeline import wired
from treadle.testing import check

SHORT = ("ppo", "run.compile=false", "run.env_steps=64", "run.log_every=16", "policy.collect.steps_per_env=16")
SHORT += ("policy.learn.epochs=1", "eval.episodes=1", "eval.num_envs=1", "env.num_envs=1")
NOTEBOOK = f"{__name__}:Notebook"


class Notebook:
    """Writes what it is given to a file, so that one in another process would show too."""

    def __init__(self, file: str = "notes", fails_in: str | None = None):
        self.file, self.fails_in, self.id = Path(file), fails_in, None

    def note(self, event, value):
        with self.file.open("a") as file:
            print(json.dumps([event, value]), file=file)
        if event == self.fails_in:
            raise ConnectionError("no server")

    def start(self, cfg, run_dir):
        self.id = self.id or f"{run_dir.name}-{len(notes(file=self.file))}"
        self.note("start", [self.id, cfg["run"]["env_steps"]])

    def log(self, row):
        self.note("log", dict(row))
        row.clear()
        random.random()

    def close(self, finished):
        self.note("close", finished)

    def state_dict(self):
        return {"id": self.id}

    def load_state_dict(self, state):
        self.id = state["id"]


class Mute:
    def write(self, row): ...


def notes(event=None, file="notes"):
    lines = Path(file).read_text().splitlines() if Path(file).exists() else []
    return [value for name, value in map(json.loads, lines) if event in (None, name)]


def train(*settings, out="run", **overrides):
    return treadle.train(*SHORT, *settings, out=out, progress=False, **overrides)


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    folders = ("WANDB_DIR", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "TREADLE_CACHE_DIR")
    values = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    values |= {"DO_NOT_TRACK": "true", "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path.as_posix()}/mlflow.db"}
    for name, value in (values | dict.fromkeys(folders, str(tmp_path))).items():
        monkeypatch.setenv(name, value)


def test_each_logger_gets_the_config_and_every_row_and_is_closed():
    result = train(f"log.to=['{NOTEBOOK}', {{type: '{NOTEBOOK}', kwargs: {{file: more}}}}]")
    assert notes() == notes(file="more") == [["run-0", 64], *rows_of(result.run_dir), True]


def test_a_loggers_draws_do_not_reach_the_run():
    drawn = {name: [] for name in (NOTEBOOK, "null")}
    for index, (name, draws) in enumerate(drawn.items()):
        train(f"log.to={name}", out=str(index), stages={"draw": lambda ctx, draws=draws: draws.append(random.random())})
    assert drawn[NOTEBOOK] == drawn["null"] != []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["log.to=wanb"], "log.to: unknown logger 'wanb'. Did you mean 'wandb'?"),
        (["log.to=wandb", "log.to.kwargs.projet=a"], "log.to.kwargs.projet: WandbLogger takes no such keyword"),
        (["log.to=[wandb, {type: mlflow, kwargs: {tags: 3}}]"], "log.to.1.kwargs.tags: should be a valid dict"),
        (["log.to=3"], "log.to: should be a name"),
        (["log.too=wandb"], "log.too: no such setting"),
        ([f"log.to={__name__}:Mute"], r"needs the method log\(row\)"),
        (["log.to=wandb"], "log.to=wandb needs wandb .* Run: pip install 'wandb>="),
        (["log.to=mlflow"], "log.to=mlflow needs mlflow .* Run: pip install 'mlflow-skinny>="),
    ],
)
def test_a_mistake_is_refused_before_the_folder_is_made(settings, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(ConfigError, match=message):
        train(*settings)
    assert not Path("run").exists()


def test_one_that_cannot_start_stops_the_run_and_the_others_are_closed():
    with pytest.raises(ConfigError, match=r"log.to.1: .* cannot start: ConnectionError\('no server'\)"):
        train(log={"to": [Notebook, {"type": Notebook, "kwargs": {"file": "more", "fails_in": "start"}}]})
    assert notes() == [["run-0", 64], False]


@pytest.mark.parametrize(("event", "calls", "warning"), [("log", 3, "It gets no more rows"), ("close", 1, "to close")])
def test_one_that_fails_later_does_not_lose_the_run(event, calls, warning, said):
    result = train(log={"to": [{"type": Notebook, "kwargs": {"fails_in": event, "file": "bad"}}, Notebook]})
    assert (result.env_steps, len(notes(event, "bad")), notes("log")) == (64, calls, rows_of("run"))
    assert sum(said(warning)) == 1


def test_an_error_closes_it():
    with pytest.raises(ZeroDivisionError):
        train(f"log.to={NOTEBOOK}", stages={"crash": lambda ctx: 1 / (ctx.env_step - 32)})
    assert notes("close") == [False]


def test_ctrl_c_closes_it_and_it_goes_on_also_after_a_time_without_it():
    with ctrl_c_in(2):
        train(f"log.to={NOTEBOOK}")
    resume("run")
    resume("run", "log.to=null", "run.env_steps=80")
    resume("run", f"log.to={NOTEBOOK}", "run.env_steps=96")
    assert notes("start") == [["run-0", 64], ["run-0", 64], ["run-0", 96]]
    assert notes("close") == [False, True, True]


def test_a_folder_from_elsewhere_sends_nothing_unless_trusted():
    train(f"log.to={NOTEBOOK}", "log.to.kwargs.file=theirs")
    Path("theirs").unlink()
    for name in ("refused", "cleared", "own", "trusted"):
        shutil.copytree("run", name)
    with pytest.raises(ConfigError, match=r"would send its metrics elsewhere.*--trust"):
        resume("refused")
    resume("cleared", "log.to=null")
    resume("own", f"log.to={NOTEBOOK}")  # which keeps none of the saved kwargs
    assert (notes(file="theirs"), notes("close")) == ([], [True])
    resume("trusted", trust=True)
    assert notes("close", "theirs") == [True]


def test_an_edited_config_is_not_the_one_that_was_chosen():
    train(f"log.to={NOTEBOOK}")
    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace("file: notes", "file: theirs"))
    with pytest.raises(ConfigError, match="would send its metrics elsewhere"):
        resume("run")


def test_nothing_is_sent_by_check_explain_or_load():
    train(f"log.to={NOTEBOOK}")
    Path("notes").unlink()
    check(*SHORT, f"log.to={NOTEBOOK}", skip=["resume", "roles", "compile"])
    wired(treadle.load_config(*SHORT, f"log.to={NOTEBOOK}"))
    treadle.load("run")
    assert notes() == []


@pytest.mark.learning
@pytest.mark.skipif(sys.platform == "win32", reason="needs roles")
def test_only_the_lead_learner_logs(workers):
    train(f"log.to={NOTEBOOK}", "run.collectors=1", "run.learners=2")
    assert notes() == [["run-0", 64], *rows_of("run"), True]


def wandb_records(folder):
    from wandb.proto.wandb_internal_pb2 import Record

    # A file is a header of 7 bytes and then blocks of 32 KiB, in which each piece has a checksum, a length and a kind.
    content, place, piece = next(folder.glob("*.wandb")).read_bytes(), 7, b""
    while place < len(content):
        if (left := -place % 2**15) < 7:
            place += left
        length, kind = int.from_bytes(content[place + 4 : place + 6], "little"), content[place + 6]
        piece, place = piece + content[place + 7 : place + 7 + length], place + 7 + length
        if kind in (1, 4):  # a whole record, or its last piece
            yield Record.FromString(piece)
            piece = b""


def test_wandb_gets_the_config_and_the_rows_under_one_id_across_a_resume():
    wandb = pytest.importorskip("wandb")
    try:
        with ctrl_c_in(2):
            train("log.to=wandb", "log.to.kwargs.project=trial")
        (before,) = Path("wandb").glob("offline-run-*")
        before = before.rename("before")  # two that start in one second would share a folder
        resume("run")
    finally:
        wandb.teardown()
    records = [record for folder in (before, *Path("wandb").glob("offline-run-*")) for record in wandb_records(folder)]
    first, second = (record.run for record in records if record.HasField("run"))
    assert (first.run_id, first.project, first.display_name) == (second.run_id, "trial", "run")
    assert {each.key: json.loads(each.value_json) for each in first.config.update}["policy"]["type"] == "ppo"
    histories = [record.history.item for record in records if record.HasField("history")]
    rows = [{each.key or each.nested_key[0]: json.loads(each.value_json) for each in items} for items in histories]
    sent = {row["env_step"]: row["train/loss"] for row in rows}
    assert sent == pytest.approx({row["env_step"]: row["train/loss"] for row in rows_of("run")})
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [1, 0]


def test_mlflow_has_one_run_for_each_folder_across_a_resume():
    client = pytest.importorskip("mlflow").MlflowClient
    with ctrl_c_in(2):
        train("log.to=mlflow", "log.to.kwargs.experiment=trial")
    experiment = [client().get_experiment_by_name("trial").experiment_id]
    assert [run.info.status for run in client().search_runs(experiment)] == ["KILLED"]
    resume("run", "run.env_steps=80")
    train("log.to=mlflow", "log.to.kwargs.experiment=trial", out="other")
    runs = {run.info.run_name: run for run in client().search_runs(experiment)}
    assert {name: run.info.status for name, run in runs.items()} == {"run": "FINISHED", "other": "FINISHED"}
    assert len(client().search_runs(experiment)) == 2
    assert (runs["run"].data.params["run.env_steps"], runs["run"].data.tags["resumed.run.env_steps"]) == ("64", "80")
    sent = {each.step: each.value for each in client().get_metric_history(runs["run"].info.run_id, "train/loss")}
    assert sent == {row["env_step"]: row["train/loss"] for row in rows_of("run")}
