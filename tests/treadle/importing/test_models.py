"""Models that are built by hand, in the form that an older Stable-Baselines3 saved."""

import base64
import json
import pickle
import zipfile
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
import torch
import typer
from typer.testing import CliRunner

import treadle
from engine import ConfigError
from tests.treadle.importing.envs import naming
from treadle.cli.importing import import_model
from treadle.importing.model import import_archive


class LeavesAMark:
    def __reduce__(self):
        return Path.touch, (Path("mark"),)


def pickled(kind, **attributes):
    payload = base64.b64encode(pickle.dumps(LeavesAMark())).decode()
    return {":type:": f"<class '{kind}'>", ":serialized:": payload, **attributes}


def box(low, high):
    return pickled(
        "gym.spaces.box.Box", dtype="float32", shape=[len(low)], low=str(np.array(low)), high=str(np.array(high))
    )


DATA = {
    "policy_class": pickled("abc.ABCMeta", __module__="stable_baselines3.common.policies"),
    "policy_kwargs": pickled("dict", activation_fn="<class 'torch.nn.modules.activation.ReLU'>"),
    "observation_space": box([-1.0, -2, 0], [1.0, 2, 5]),
    "action_space": box([0.0, -1], [10.0, 3]),
    "learning_rate": pickled("function"),
    "clip_range": pickled("function"),
    "n_epochs": 2,
    "n_steps": 8,
    "batch_size": 8,
    "gamma": 0.9,
    "num_timesteps": 1000,
}
# A shared layer keeps the first two numbers if they are positive, and the action is (4 + 8 x, y).
WEIGHTS = {
    "log_std": torch.zeros(2),
    "mlp_extractor.shared_net.0.weight": torch.eye(2, 3),
    "mlp_extractor.shared_net.0.bias": torch.zeros(2),
    "action_net.weight": torch.tensor([[8.0, 0], [0, 1]]),
    "action_net.bias": torch.tensor([4.0, 0]),
    "value_net.weight": torch.ones(1, 2),
    "value_net.bias": torch.zeros(1),
}
ARM = naming("vector", "arm")


def saved(thing):
    torch.save(thing, file := BytesIO())
    return file.getvalue()


def write(data=None, weights=None, **files):
    members = {"data": json.dumps(DATA | (data or {})), "policy.pth": saved(WEIGHTS | (weights or {})), **files}
    with zipfile.ZipFile("model.zip", "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return Path("model.zip")


def imported(source, *overrides, statistics=None):
    return import_archive(source, [*ARM, "eval.episodes=1", "run.compile=false", *overrides], Path("run"), statistics)[
        1
    ]


def test_the_command_gives_a_run_that_acts_as_worked_out_and_nothing_is_unpickled():
    write(**{"policy.optimizer.pth": saved(LeavesAMark()), "pytorch_variables.pth": pickle.dumps(LeavesAMark())})
    (app := typer.Typer()).command()(import_model)
    result = CliRunner().invoke(app, ["model", *ARM, "seed=3", "--out", "run", "--json"])
    told = json.loads(result.stdout)
    assert told["run_dir"] == "run"
    assert all(text in str(told) for text in ("starts anew", "clip_range is a pickled function", "shared layers"))
    agent, cfg = treadle.load("run"), treadle.load_config("run/config.yaml")
    np.testing.assert_allclose(agent.act([0.5, -1, 3]), [8, 0], atol=1e-6)
    np.testing.assert_allclose(agent.act([1, 2, 3]), [10, 2], atol=1e-6)  # 12 is past the bound
    assert (cfg.seed, cfg.policy.discount_factor, cfg.policy.learn.epochs) == (3, 0.9, 2)
    assert not Path("mark").exists()


def test_a_new_run_can_start_from_it():
    imported(write())
    still = ["run.init_from=run", "run.env_steps=8", "policy.learn.learning_rate=0"]
    result = treadle.train("run/config.yaml", *still, progress=False)
    np.testing.assert_allclose(treadle.load(result.run_dir).act([0.5, -1, 3]), [8, 0], atol=1e-6)


def test_weights_that_were_saved_on_a_gpu(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
        assert b"cuda:0" in write().read_bytes()
    imported(Path("model.zip"))
    np.testing.assert_allclose(treadle.load("run").act([0.5, -1, 3]), [8, 0], atol=1e-6)


def network(**arguments):
    return {"data": {"policy_kwargs": arguments}}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"policy.pth": saved({"weight": LeavesAMark()})}, "more than tensors"),
        ({"policy.pth": b"cut short"}, "damaged"),
        ({"parameter_list": "[]"}, "TensorFlow"),
        ({"data": {"policy_class": {"__module__": "sb3_contrib.tqc.policies"}}}, "sb3-contrib"),
        ({"data": {"policy_class": {"__module__": "__main__"}}}, "custom one, from __main__"),
        ({"data": {"cg_max_steps": 15}}, "TRPO"),
        (network(features_extractor_class="<class '__main__.NatureCNN'>"), "custom features extractor"),
        (network(activation_fn="<class 'torch.nn.modules.activation.Softsign'>"), "Softsign"),
        (network(activation_fn="<class 'mine.ReLU'>"), "mine.ReLU"),
        (network(squash_output=True), "squash_output"),
        ({"weights": {"features_extractor.scale": torch.ones(3)}}, "no place for the model's features_extractor.scale"),
        ({"weights": {"action_net.bias": torch.tensor([0, torch.nan])}}, "NaN"),
        ({"weights": {"mlp_extractor.shared_net.0.weight": torch.eye(2)}}, "do not fit"),
        ({"data": {"action_space": box([-1.0, -1], [1.0, 1])}}, "RescaleAction"),
        ({"data": {"action_space": pickled("gym.spaces.discrete.Discrete", n=2)}}, r"actions are Discrete\(\[2\]\)"),
        ({"data": {"observation_space": box([0.0] * 4, [1.0] * 4)}}, r"observations are Box\(\[4\]\)"),
        ({"data": {"observation_space": box([0.0] * 6, [1.0] * 6)}}, "other bounds"),
        ({"data": {"observation_space": pickled("gym.spaces.tuple.Tuple")}}, "Tuple"),
        ({"data": {"gamma": "high"}}, "gamma should be a number"),
    ],
)
def test_what_cannot_give_the_same_actions_is_refused(changes, cause):
    with pytest.raises(ConfigError, match=cause):
        imported(write(**changes))
    assert [path.name for path in Path().iterdir()] == ["model.zip"]


@pytest.mark.parametrize(
    "override",
    ["policy.model.activation=tanh", "policy.normalize.observations=true", "policy.type=sac", "run.init_from=other"],
)
def test_an_override_may_not_change_the_model(override):
    with pytest.raises(ConfigError, match=override.partition("=")[0]):
        imported(write(), override)
    assert not Path("run").exists()


def test_other_files_are_refused():
    Path("notes.zip").write_text("not a zip")
    for source, cause in (("notes.zip", "whole .zip"), ("missing.zip", "No such file")):
        with pytest.raises(ConfigError, match=cause):
            imported(Path(source))
    with pytest.raises(ConfigError, match="env.id=ID"):
        import_archive(write(), [], None)


def test_a_folder_with_files_is_left_alone():
    Path("run").mkdir()
    Path("run/mine.txt").write_text("mine")
    with pytest.raises(ConfigError, match="already holds files"):
        imported(write())
    assert [path.name for path in Path("run").iterdir()] == ["mine.txt"]


def test_a_full_disk_leaves_no_folder(monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("engine.checkpoint.store.write", fail)
    with pytest.raises(ConfigError, match="No space left"):
        imported(write())
    assert not Path("run").exists()


STATISTICS = {"mean": [1, 0, 0], "var": [4, 1, 1], "count": 100}


def test_statistics_from_json_are_applied():
    source = write({"_last_original_obs": pickled("numpy.ndarray")})
    assert "trained under VecNormalize" in import_archive(source, ARM, Path("raw"))[1].warnings[0]
    Path("stats.json").write_text(json.dumps(STATISTICS), encoding="utf-8-sig")
    assert not imported(source, statistics=Path("stats.json")).warnings
    np.testing.assert_allclose(treadle.load("run").act([2, 1, 0]), [8, 1], atol=1e-6)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"clip_obs": 5}, "clip_obs=5"),
        ({"mean": [0, 0]}, r"shape \[2\]"),
        ({"var": [1, -1, 1]}, "negative"),
        ({"varience": 1}, "holds varience"),
        ({"mean": np.array([LeavesAMark()])}, "Cannot read"),
    ],
)
def test_faulty_statistics_are_refused(changes, cause):
    np.savez("stats.npz", **STATISTICS | changes)
    with pytest.raises(ConfigError, match=cause):
        imported(write(), statistics=Path("stats.npz"))
    assert not Path("mark").exists()


def test_the_pickle_of_vecnormalize_is_never_opened():
    Path("vecnormalize.pkl").write_bytes(pickle.dumps(LeavesAMark()))
    with pytest.raises(ConfigError, match="numpy.savez"):
        imported(write(), statistics=Path("vecnormalize.pkl"))
    assert "vecnormalize.pkl suggests" in imported(write()).warnings[0]
    assert not Path("mark").exists()
