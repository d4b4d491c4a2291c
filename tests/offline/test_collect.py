"""`treadle collect` writes what Minari opens, and what training reads back."""

import json
from functools import partial
from pathlib import Path

import gymnasium as gym
import minari
import numpy as np
import pytest
from gymnasium import spaces
from typer.testing import CliRunner

import treadle
from engine import ConfigError, load_dataset
from tests.helpers import Counter, listed
from tests.offline.test_training import train
from tests.policies.recipes import Strict
from treadle.cli.collecting import collect
from treadle.cli.commands import app


def trained(env, *settings, out="run"):
    quick = ("policy.collect.steps_per_env=4", "env.num_envs=1", "eval.episodes=1", "eval.max_episode_steps=20")
    return Path(train("a2c", *quick, *settings, env=env, out=out).run_dir)


def test_minari_opens_it_and_it_holds_the_agents_own_actions():
    agent = treadle.load(trained("Pendulum-v1"))
    done = CliRunner().invoke(app, ["collect", "run", "--episodes", "3", "--json"], catch_exceptions=False)
    result = json.loads(done.stdout)
    assert (result["dataset_id"], result["episodes"], result["steps"]) == ("a2c-v0", 3, 60)
    assert list(minari.list_local_datasets()) == ["a2c-v0"]
    dataset = minari.load_dataset("a2c-v0")
    assert (dataset.total_steps, dataset.recover_environment().spec.id) == (60, "Pendulum-v1")
    for episode in dataset:
        assert (len(episode.observations), episode.truncations.nonzero()[0].tolist()) == (21, [19])
        assert episode.actions == pytest.approx(np.array([*map(agent.act, episode.observations[:-1])]), abs=1e-6)
    assert np.mean([episode.rewards.sum() for episode in dataset]) == pytest.approx(result["mean_return"])
    assert collect([Path("run")], 1)["dataset_id"] == "a2c-v1"


def test_seeds_sampling_and_random_shares():
    run = trained("Pendulum-v1")

    def rows(runs=1, **options):
        return load_dataset(collect([run] * runs, 4, **options)["path"]).rows

    plain = rows()
    assert rows().obs.tolist() == plain.obs.tolist() != rows(seed=1).obs.tolist()
    assert np.abs(plain.action).max() < 0.1
    assert np.abs(rows(sample=True).action).max() == 2  # as the environment got them, clipped
    mixed = rows(runs=2, random_shares=[0.25, 1])
    assert (np.abs(mixed.action) > 0.1).reshape(4, 80).mean(1) == pytest.approx([0.25, 0.95] * 2, abs=0.15)
    assert len(np.unique(mixed.obs[::20], axis=0)) == 16


def test_nothing_is_overwritten_and_a_failure_leaves_nothing():
    run, other = trained("Pendulum-v1"), trained("CartPole-v1", out="other")
    collect([run], 1, out=Path("sets/my data"), best=True)
    assert minari.MinariDataset("sets/my data/data").spec.dataset_id == "my-data-v0"
    with pytest.raises(ConfigError, match="nothing is overwritten"):
        collect([run], 2, out=Path("sets/my data"))
    with pytest.raises(ConfigError, match="other has the observation_space"):
        collect([run, other], 1, out=Path("sets/both"))
    with pytest.raises(ConfigError, match="--random is a share"):
        collect([run], 1, random_shares=[30])
    assert [path.name for path in Path("sets").iterdir()] == ["my data"]


def test_a_vector_environments_resets_are_not_recorded():
    run = trained(lambda num_envs: gym.vector.SyncVectorEnv([Counter] * num_envs), "eval.num_envs=2")
    rows = load_dataset(collect([run], 5)["path"]).rows
    assert listed(rows, "obs", "next_obs", "terminated") == [[0, 1] * 5, [1, 2] * 5, [0, 1] * 5]


@pytest.mark.parametrize(
    ("observations", "actions", "masked"),
    [
        (spaces.Dict(image=spaces.Box(0, 255, (32, 32, 1), np.uint8)), spaces.MultiDiscrete([2, 3], start=[1, 9]), 1),
        (
            spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Box(0, 1, (2,), np.float64)]),
            spaces.Dict(push=spaces.Box(300, 500), gear=spaces.Tuple([spaces.Discrete(2), spaces.MultiBinary(2)])),
            0,
        ),
    ],
)
def test_any_spaces_go_from_a_run_through_a_dataset_into_a_new_run(observations, actions, masked):
    env = partial(Strict, observations, actions, masked)
    source = collect([trained(env)], 4, random_shares=[0.5], sample=True)["path"]
    if masked:
        assert np.diff(load_dataset(source).rows.obs.observation.image.ravel() + 0.0).std() > 100  # JPEG would blur
    for preset, online in (("bc", "ppo"), ("marwil", "pg")):
        cloned = train(preset, "policy.learn.batch_size=4", data=source).run_dir
        settings = ("policy.learn.learning_rate=0", "policy.collect.steps_per_env=4", "env.num_envs=1")
        tuned = train(online, *settings, "eval.episodes=1", f"run.init_from={cloned}", env=env).run_dir
        policies, obs = [treadle.load(run).policy for run in (cloned, tuned)], load_dataset(source).rows.obs
        before, after = (each.model(each.normalized(each.on_device({"obs": obs})).obs).tolist() for each in policies)
        assert before == after
