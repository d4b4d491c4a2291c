"""Loading keeps every recorded transition with its true ending, or names the key and row that it cannot."""

import json
import pickle
import sys
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

from engine import ConfigError, load_dataset
from tests.helpers import listed
from tests.recordings import saved

# One episode that terminates, one that times out, and one that the file cuts off.
CLEAN = {
    "observations": np.float32([0, 1, 2, 10, 11, 20, 21])[:, None],
    "next_observations": np.float32([1, 2, 3, 11, 12, 21, 22])[:, None],
    "actions": np.array([0, 1, 2, 0, 1, 2, 0]),
    "rewards": np.float32([1, 2, 4, 8, 16, 32, 64]),
    "terminals": np.array([0, 0, 1, 0, 0, 0, 0], bool),
    "timeouts": np.array([0, 0, 0, 0, 1, 0, 0], bool),
}
LINE = spaces.Box(0, 30, (1,))
ENV = SimpleNamespace(observation_space=LINE, action_space=spaces.Discrete(3))


def changed(key, row, value):
    values = CLEAN[key].astype(float)
    values[row] = value
    return {key: values}


def in_minari(folder, *episodes, observation_space=LINE, action_space=ENV.action_space):
    """Each episode is its observations, its rewards, and how it ends."""
    Path(folder).mkdir(parents=True)
    storage = MinariStorage.new(Path(folder, "data").resolve(), observation_space, action_space)
    for obs, rewards, end in episodes:
        last = np.arange(len(rewards)) == len(rewards) - 1
        flags = {name: last & (name == end) for name in ("terminations", "truncations")}
        obs = obs if isinstance(obs, dict) else np.float32(obs)[:, None]
        storage.update_episodes([EpisodeBuffer(observations=obs, actions=last * 1, rewards=rewards, **flags)])
    return folder


@pytest.mark.parametrize("timeouts", [CLEAN["timeouts"], None])
def test_episodes_end_at_a_flag_at_a_jump_and_at_the_files_end(timeouts):
    dataset = load_dataset(saved(CLEAN, timeouts=timeouts), ENV)
    assert listed(dataset.transitions(), "next_obs", "terminated", "truncated") == [
        [1, 2, 3, 11, 12, 21, 22],
        [0, 0, 1, 0, 0, 0, 0],
        [0, 0, 0, 0, 1, 0, 1],
    ]
    assert [listed(episode, "obs") for episode in dataset.episodes()] == [[0, 1, 2], [10, 11], [20, 21]]
    assert dataset.returns.tolist() == [7, 24, 96]


def test_without_next_observations_a_cut_off_episode_bootstraps_from_its_own_last_row():
    dataset = load_dataset(saved(CLEAN, next_observations=None), ENV)
    assert (len(dataset), dataset.returns.tolist()) == (7, [7, 24, 96])
    assert listed(dataset.transitions(), "obs", "next_obs", "terminated", "truncated") == [
        [0, 1, 2, 10, 20],
        [1, 2, 2, 11, 21],
        [0, 0, 1, 0, 0],
        [0, 0, 0, 1, 1],
    ]


def test_termination_wins_and_one_episode_may_hold_its_last_observation():
    ends = [0, 0, 1]
    file = saved({"observations": [0.0, 1, 2, 3], "actions": ends, "rewards": [1, 2, 4]}, terminals=ends, timeouts=ends)
    rows = load_dataset(file, ENV).rows
    assert listed(rows, "obs", "reward", "next_obs", "truncated") == [[0, 1, 2], [1, 2, 4], [1, 2, 3], [0, 0, 0]]


@pytest.mark.parametrize("envs", [ENV, None])
def test_files_as_users_save_them_load_as_clean_ones(envs, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    untidy = {key: np.asfortranarray(values.reshape(7, 1), ">f8") for key, values in CLEAN.items()}
    with h5py.File("Data.H5", "w") as file:
        file.update({**untidy, "infos/qpos": np.zeros(2), "metadata/algorithm": "SAC"})
    saved(untidy, "my data.NPZ", infos=np.array([{"never": "opened"}]))
    clean = load_dataset(saved(CLEAN), envs)
    for source in ("~/my data.NPZ", Path("Data.H5")):
        dataset = load_dataset(source, envs)
        assert (dataset.state_dict(), dataset.action_space) == (clean.state_dict(), spaces.Discrete(3))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards": None, "reward": CLEAN["rewards"]}, "there is no `rewards`. Did you mean 'reward'"),
        ({"terminals": None}, "there is no `terminals`"),
        ({"timeouts": None, "truncations": CLEAN["timeouts"]}, "`truncations` would not be read. Call it `timeouts`"),
        ({"actions": CLEAN["actions"][:5]}, "`actions` has 5 rows and `observations` has 7, so row 5"),
        ({"observations": np.zeros((8, 1))}, "`observations` has 8 rows"),
        ({key: values[:0] for key, values in CLEAN.items()}, "there are no rows"),
        (changed("observations", 3, np.nan), "`observations` has nan at row 3"),
        (changed("next_observations", 6, np.inf), "`next_observations` has inf at row 6"),
        (changed("rewards", 2, 1e300), "`rewards` has 1e.300 at row 2, which is too large"),
        (changed("observations", 4, 31), "`observations` has 31 at row 4, which is outside Box"),
        (changed("actions", 5, 3), "`actions` has 3 at row 5, which is outside Discrete"),
        (changed("actions", 1, 0.5), "`actions` has 0.5 at row 1, but Discrete.3. holds whole numbers"),
        (changed("terminals", 1, 0.99), "`terminals` has 0.99 at row 1, but should be 0 or 1"),
        ({"observations": np.zeros((7, 2))}, r"`observations` has the shape \[2\] from row 0"),
        ({"rewards": np.array(list("abcdefg"))}, "`rewards` should be an array of numbers"),
        ({"terminals": np.array(True)}, "`terminals` should be an array of numbers"),
    ],
)
def test_a_fault_is_named_by_key_and_row(changes, message):
    with pytest.raises(ConfigError, match=message):
        load_dataset(saved(CLEAN, **changes), ENV)


def test_nothing_is_unpickled_and_a_broken_file_is_named(monkeypatch):
    saved(CLEAN, "objects.npz", actions=np.array([{"harmless": 1}] * 7))
    for name in ("pickle.npz", "pickle.hdf5", "pickle.pkl"):
        Path(name).write_bytes(pickle.dumps({"harmless": 1}))
    Path("short.npz").write_bytes(Path(saved(CLEAN)).read_bytes()[:-200])
    for name in ("load", "loads"):
        monkeypatch.setattr(pickle, name, lambda *args, **kwargs: pytest.fail("unpickled"))
    for name in ("objects.npz", "pickle.npz", "pickle.hdf5", "pickle.pkl", "short.npz", "absent.npz"):
        with pytest.raises(ConfigError, match=name):
            load_dataset(name)


def test_spaces_are_inferred_unless_they_are_stated():
    amounts = {"source": saved(CLEAN, actions=[300, 450, 500.0001, 350.5, 400, 400, 400])}
    assert load_dataset(amounts).action_space == spaces.Box(300, 500.0001)
    assert load_dataset(amounts).observation_space == spaces.Box(-np.inf, np.inf)
    stated = load_dataset({**amounts, "action_space": {"low": 300, "high": 500}, "observation_space": {"n": 23}})
    assert (stated.action_space, stated.observation_space) == (spaces.Box(300, 500), spaces.Discrete(23))
    assert stated.rows.action[:3].tolist() == [[300], [450], [500]]  # rounding is forgiven, and the scale is kept
    with pytest.raises(ConfigError, match="The dataset's action_space is Discrete.5., but the environment's"):
        load_dataset({"source": saved(CLEAN), "action_space": {"n": 5}}, ENV)
    with pytest.raises(ConfigError, match="data.action_space: should give either n"):
        load_dataset({**amounts, "action_space": {"low": 0}})


def test_minari_by_id_or_folder_has_one_more_observation_and_may_end_with_neither_flag():
    episodes = [([0, 1, 2, 3], [1, 2, 4], "terminations"), ([10, 11, 12], [8, 16], "truncations")]
    in_minari("minari/mine/line-v0", *episodes, ([20, 21, 22], [32, 64], None))
    expected = load_dataset(saved(CLEAN, actions=[0, 0, 1, 0, 1, 0, 1]), ENV).state_dict()
    for source in ("mine/line-v0", "minari/mine/line-v0", "minari/mine/line-v0/data/main_data.hdf5"):
        dataset = load_dataset(source)
        assert (dataset.state_dict(), dataset.observation_space) == (expected, LINE)
    with pytest.raises(ConfigError, match="Did you mean 'mine/line-v0'. Treadle downloads nothing"):
        load_dataset("mine/line-v1")


@pytest.mark.parametrize(
    ("episode", "message"),
    [
        (([5, 6, 7], [1, np.nan], None), "`rewards` has nan at row 1 of episode 1"),
        (([5, 6, np.nan], [1, 1], None), "`observations` has nan at row 2 of episode 1"),
        (([5, 6], [1, 1], None), "in episode 1, `observations` has 2 rows where 2 rewards need 3"),
    ],
)
def test_a_fault_in_minari_is_named_by_episode_too(episode, message):
    with pytest.raises(ConfigError, match=message):
        load_dataset(in_minari("line", ([0, 1, 2, 3], [1, 2, 4], None), episode))


def test_minaris_jpeg_images_load_and_a_masked_action_is_refused():
    space = spaces.Dict(image=spaces.Box(0, 255, (32, 32, 3), np.uint8), action_mask=spaces.MultiBinary(3))
    obs = {"image": np.full((3, 32, 32, 3), 51, np.uint8), "action_mask": np.ones((3, 3), np.int8)}
    rows = load_dataset(in_minari("images", (obs, [1, 1], None), observation_space=space)).rows
    assert (rows.obs.image.dtype, rows.obs.image.shape, rows.next_obs.image.max()) == (np.uint8, (2, 32, 32, 3), 51)
    obs["action_mask"][1, 1] = 0
    with pytest.raises(ConfigError, match="`actions` has 1 at row 1 of episode 0, which action_mask forbids"):
        load_dataset(in_minari("masked", (obs, [1, 1], None), observation_space=space))


def test_a_minari_datasets_env_spec_imports_nothing():
    Path("named_in_spec.py").write_text("Env = None")
    file = Path(in_minari("line", ([0, 1], [1], None)), "data", "metadata.json")
    spec = {"id": "Line-v0", "entry_point": "named_in_spec:Env", "additional_wrappers": []}
    metadata = {**json.loads(file.read_text()), "env_spec": json.dumps(spec)}
    file.write_text(json.dumps(metadata))
    assert len(load_dataset("line")) == 1
    del metadata["action_space"]
    file.write_text(json.dumps(metadata))
    with pytest.raises(ConfigError, match="lacks its spaces"):
        load_dataset("line")
    assert "named_in_spec" not in sys.modules


def test_the_missing_extra_is_named_with_its_command(monkeypatch):
    in_minari("line", ([0, 1], [1], None))
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ConfigError, match=r"Run: pip install 'minari\[hdf5\]"):
        load_dataset("line")


@pytest.mark.parametrize("blurred", [lambda values: values.astype(np.float16), lambda values: values * (1 + 5e-8)])
def test_rounding_in_next_observations_ends_no_episode(blurred, said):
    obs, next_obs = (CLEAN[key].astype(np.float64) / 7 for key in ("observations", "next_observations"))
    assert load_dataset(saved(CLEAN, observations=obs, next_observations=blurred(next_obs))).returns.tolist() == [
        7,
        24,
        96,
    ]
    assert not any(said("no flag is set"))


def test_an_unflagged_break_is_pointed_out_and_a_next_observation_must_fit_its_space(said):
    assert len(load_dataset(saved(CLEAN, timeouts=None)).returns) == 3
    assert sum(said("In 1 of 7 rows, from row 4")) == 1
    with pytest.raises(ConfigError, match="next_observations.*row 0|row 0.*next_observations"):
        load_dataset(saved(CLEAN, next_observations=CLEAN["next_observations"] * 100), ENV)
