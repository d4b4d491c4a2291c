import collections
import json
import logging
import random
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode

import treadle
from engine import TreadleError
from engine.checkpoint import weights_sha256
from engine.config.documents import to_yaml
from engine.notices import log
from engine.seeding import seed_globals
from policies import DQNPolicy, OffPolicySettings, PGPolicy
from tests.helpers import Counter, Spy
from tests.recordings import demonstrations_for, few_updates, steps_for
from tests.resume.stopping import assert_stops_change_nothing, small
from treadle.config.presets import presets
from treadle.inference.saved import evaluate_run

SHORT = ("run.env_steps=1200", "run.compile=false", "eval.episodes=3", "run.collectors=0")


def train(preset, *assignments, **overrides):
    return treadle.train(preset, *SHORT, *assignments, progress=False, **overrides)


@pytest.mark.parametrize("preset", presets())
def test_every_preset_runs_and_leaves_a_whole_run_folder(preset):
    own = [f"run.env_steps={steps_for(preset)}", *demonstrations_for(preset), *few_updates(preset)]
    result, cfg = train(preset, *own), treadle.load_config(preset, *SHORT, *own)
    folder = Path(result.run_dir)
    assert result.env_steps >= cfg.run.env_steps
    assert result.updates > 0
    assert treadle.load_config(folder / "config.yaml") == cfg
    assert json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])["final/return"] == result.eval_return
    assert len(list(folder.glob("events.out.tfevents.*"))) == 1
    figures = evaluate_run(folder, None, None)
    fields = dict(vars(result))
    assert fields.pop("findings") == {}
    assert {key: value for key, value in figures.items() if "/" not in key} == pytest.approx(fields)
    loaded = treadle.load(folder)
    assert weights_sha256(loaded.policy.get_weights()) == result.weights_sha256
    for agent in loaded.agents.values() if "agents" in cfg else [loaded]:
        agent.observation_space.seed(0)  # a mask that allows nothing is an error
        assert agent.action_space.contains(agent.act(agent.observation_space.sample()))


@pytest.mark.parametrize(
    "arguments",
    [("ppo-rnd-lock",), ("dqn-her-bitflip", "policy.nstep=3", "replay.prioritized=true", "reward_model.type=rnd")],
)
def test_a_seed_repeats_bit_for_bit(arguments):
    first, again, other = (train(*arguments, seed=seed).weights_sha256 for seed in (0, 0, 1))
    assert first == again != other


@pytest.mark.parametrize("preset", ["ppo-cartpole", "dqn"])
def test_a_reward_model_changes_learning_through_its_reward_alone(preset):
    def zero(batch):
        return torch.zeros_like(batch.reward)

    def tilt(batch):
        return batch.next_obs[:, 2]

    plain = train(preset).weights_sha256
    unchanged = [train(preset, reward_model=zero), train(preset, "reward_model.type=rnd", "reward_model.weight=0")]
    changed = [train(preset, reward_model=tilt), train(preset, "reward_model.type=rnd")]
    assert [result.weights_sha256 == plain for result in unchanged + changed] == [True, True, False, False]


@pytest.mark.parametrize("mode", [AutoresetMode.SAME_STEP, AutoresetMode.DISABLED, "subprocess"])
def test_how_environments_are_stepped_does_not_change_what_is_learned(mode):
    def vector(num_envs):
        return gym.make_vec("CartPole-v1", num_envs, "sync", {"autoreset_mode": mode})

    few = ("env.num_envs=2", "eval.episodes=1")
    other = train("ppo-cartpole", *few, env={"subprocess": True} if mode == "subprocess" else vector)
    assert other.weights_sha256 == train("ppo-cartpole", *few).weights_sha256


@pytest.mark.parametrize("preset", ["pg", "ppo-cartpole", "dqn"])
def test_a_native_next_step_vector_environment_trains(preset):
    result = train(preset, "env.num_envs=4", env=lambda num_envs: gym.make_vec("CartPole-v1", num_envs))
    rows = [json.loads(line) for line in (Path(result.run_dir) / "metrics.jsonl").read_text().splitlines()]
    assert result.updates > 0
    assert all(row["collect/return"] == row["collect/length"] for row in rows if "collect/return" in row)


@pytest.mark.parametrize(
    ("preset", "env"),
    [("ppo", "Pendulum-v1"), ("pg", "Pendulum-v1"), ("dqn", "FrozenLake-v1"), ("ppo", "Blackjack-v1")],
)
def test_a_loaded_agent_acts_in_the_environments_own_spaces(preset, env):
    agent, env = treadle.load(train(preset, env=env).run_dir), gym.make(env)
    obs, _ = env.reset(seed=0)
    agent.reset()
    sampled = [agent.act(obs, deterministic=False) for _ in range(100)]
    assert all(map(env.action_space.contains, sampled))
    assert len(np.unique(sampled)) > 1 == len(np.unique([agent.act(obs) for _ in range(10)]))


def test_an_agent_loads_without_its_environment_and_refuses_a_wrong_observation():
    folder = Path(train("dqn", env=lambda: Counter(in_dict=True)).run_dir)
    config = folder / "config.yaml"
    config.write_text(config.read_text().replace("tests.treadle", "gone"))
    agent = treadle.load(folder)
    assert agent.act({"values": [1]}) in (0, 1)
    with pytest.raises(TreadleError, match=r"shape \(2,\)"):
        agent.act({"values": [1, 2]})


def test_a_policy_class_from_python_is_trained_and_named_when_it_is_missing():
    mine = PGPolicy.with_updates("Mine")
    config = Path(train("pg", policy=mine).run_dir) / "config.yaml"
    assert type(treadle.load(config.parent).policy) is mine
    config.write_text(to_yaml(treadle.load_config("pg")))
    with pytest.raises(TreadleError, match=r"policy=Mine"):
        treadle.load(config.parent)
    assert type(treadle.load(config.parent, policy=mine).policy) is mine


@pytest.mark.parametrize(("progress", "level", "shown"), [(True, 0, 1), (False, 0, 0), (True, logging.WARNING, 0)])
def test_notices_come_with_progress_unless_the_caller_chose_a_level(progress, level, shown, monkeypatch, capsys):
    for name, value in {"handlers": [], "propagate": False}.items():  # as in a script, which has no handler
        monkeypatch.setattr(log, name, value)
    before = log.level
    log.setLevel(level)
    try:
        treadle.train("pg", "env.num_envs=32", "run.env_steps=32", "eval.episodes=1", progress=progress)
        assert (log.level, log.handlers) == (level, [])
    finally:
        log.setLevel(before)
    assert capsys.readouterr().err.count("step one by one") == shown


def test_training_hands_the_callers_generators_back():
    def draws():
        return random.random(), np.random.rand(), torch.rand(()).item()

    for _ in range(2):  # some libraries draw as they are first imported
        seed_globals(5)
        train("pg", "run.env_steps=20", "policy.collect.steps_per_env=20", "eval.episodes=1")
    got = draws()
    seed_globals(5)
    assert got == draws()


def test_a_run_whose_folder_is_replaced_ends_with_a_message():
    def move(row):
        if Path("run").is_dir():
            shutil.rmtree("run/checkpoints", ignore_errors=True)
            Path("run/checkpoints").touch()

    with pytest.raises(TreadleError, match="Cannot write in the run folder .*run"):
        train("ppo-cartpole", "run.env_steps=600", "run.log_every=200", out="run", on_metrics=move)


def test_a_recorded_column_cannot_take_the_name_of_replays_weights():
    heavy = DQNPolicy.with_updates(extra_action_out_fn=lambda policy, step, sampled: {"weight": sampled.action * 0.0})
    with pytest.raises(TreadleError, match="records a column `weight`"):
        train("dqn", policy=heavy)


@pytest.mark.parametrize(("target", "epochs"), [(1e-12, 1), (10, 5)])
def test_target_kl_ends_the_epochs_early(target, epochs):
    settings = ["env.num_envs=1", "policy.collect.steps_per_env=64", "run.env_steps=64", "policy.learn.batch_size=16"]
    result = train("ppo", *settings, "policy.learn.epochs=5", f"policy.learn.target_kl={target}")
    assert result.updates == 4 * epochs


class WithLayer(torch.nn.Sequential):
    def __init__(self, observation_space, action_space, layer):
        super().__init__(
            torch.nn.Linear(4, 2), {"BatchNorm1d": torch.nn.BatchNorm1d(2), "Dropout": torch.nn.Dropout()}[layer]
        )

    def value(self, obs):
        return self(obs).sum(1)


@pytest.mark.parametrize(("layer", "updates"), [("BatchNorm1d", 1), ("Dropout", 2)])
def test_a_layer_with_a_training_mode_is_pointed_out_and_gets_no_lone_row(layer, updates, said):
    settings = ["env.num_envs=1", "policy.collect.steps_per_env=65", "run.env_steps=65", "policy.learn.epochs=1"]
    assert train("ppo", *settings, policy={"model": {"type": WithLayer, "kwargs": {"layer": layer}}}).updates == updates
    assert said(f"network has {layer}, which") == [True]


class VisitCounts:
    def __init__(self):
        self.visits = collections.Counter()

    def estimate(self, batch):
        self.visits.update(obs.tobytes() for obs in batch.next_obs.numpy())
        return [self.visits[obs.tobytes()] ** -0.5 for obs in batch.next_obs.numpy()]

    def state_dict(self):
        return vars(self)

    def load_state_dict(self, state):
        vars(self).update(state)


def test_a_reward_model_that_counts_by_bytes_resumes_exactly():
    assert_stops_change_nothing("ppo-rnd-lock", *small("ppo-rnd-lock"), reward_model=VisitCounts, stops=(4,))


class HandWritten(Spy):
    settings = OffPolicySettings

    def __init__(self, observation_space, action_space, cfg):
        super().__init__()
        self.observation_space, self.action_space = observation_space, action_space


def test_loading_a_hand_written_policy_says_what_its_state_lacks():
    Path("mine.yaml").write_text("run.env_steps: 20")
    result = treadle.train("mine.yaml", policy=HandWritten, progress=False)
    with pytest.raises(TreadleError, match="lacks observation_space, action_space, weights, env_step"):
        treadle.load(result.run_dir)
