"""What holds for every reward model, alone or in a list."""

import shutil
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import treadle
from engine import ConfigError, ReplayBuffer, Role, Task, checkpoint, make_envs
from engine.data.batch import to_arrays
from engine.data.columns import leaves
from engine.runner.state import stateful_parts
from middleware import make_reward_model
from middleware.reward_models import make
from middleware.reward_models.settings import BUILT_IN
from tests.helpers import use_stages
from tests.policies.batches import THREE, VECTOR
from tests.policies.recipes import Strict, brief
from tests.recordings import played, saved
from tests.resume.stopping import assert_stops_change_nothing
from tests.roles.parts import rows_of
from treadle.cli.collecting import collect
from treadle.config.algorithms import policy_class

MODELS = [name for name in BUILT_IN if name not in ("saved", "shaping")]  # those two learn nothing
ON_POLICY = ("guided-cost", "airl")
REPLACING = [name for name in MODELS if BUILT_IN[name].needs_data or name == "preferences"]
QUICK = {"updates": 2, "clone_updates": 2, "episodes_per_level": 2, "hidden_sizes": [8], "expert_rows": 12}
QUICK |= {"exploration_steps": 10, "round_steps": 15, "round_labels": 4, "labels": 16, "segment_length": 12}
ARM = spaces.Box(-1, 1, (2,))
ENV = partial(Strict, VECTOR, THREE)


def quick(name):
    return {"type": name, **{key: value for key, value in QUICK.items() if key in BUILT_IN[name].model_fields}}


def with_model(names, env=ENV):
    """The overrides that choose these models, and give them demonstrations if they need any."""
    data = {"data": demonstrations(env)} if any(BUILT_IN[name].needs_data for name in names.split()) else {}
    models = [quick(name) for name in names.split()]
    return {"reward_model": models if len(models) > 1 else models[0], **data}


def demonstrations(env):
    if not isinstance(env().observation_space, spaces.Dict):
        return saved(played(env(), 6))
    run = treadle.train("pg", "run.env_steps=1", "policy.collect.steps_per_env=1", env=env, progress=False)
    return collect([run.run_dir], 4, sample=True)["path"]


def trained(cfg, env=ENV, iterations=2):
    """The policy's weights, each batch that it learned from, and the task."""
    batches = []
    with Task().start() as task:
        envs = make_envs(cfg, env=env)
        policy = policy_class(cfg)(envs.observation_space, envs.action_space, cfg.policy, seed=0, compile=False)
        learn = policy.learn_on_batch
        policy.learn_on_batch = lambda batch: batches.append(to_arrays(batch)) or learn(batch)
        use_stages(cfg, policy, envs)
        task.run(max_step=iterations)
    return checkpoint.weights_sha256(policy.get_weights()), batches, task


PAIRS = [(preset, name) for preset in ("ppo", "dqn") for name in MODELS if preset == "ppo" or name not in ON_POLICY]


@pytest.mark.parametrize(("preset", "name"), [*PAIRS, ("r2d2", "ngu"), ("r2d2", "pwil")])
def test_the_estimate_reaches_the_loss_and_replay_keeps_the_environments_reward(preset, name, monkeypatch):
    buffer_, one_step = ReplayBuffer(100), ["policy.nstep=1"] * (preset != "ppo")
    monkeypatch.setattr("treadle.assembly.supplies.ReplayBuffer", lambda size: buffer_)
    paid, step = [], Strict.step
    monkeypatch.setattr(Strict, "step", lambda *args: paid.append((result := step(*args))[1]) or result)
    weights, batches, task = trained(brief(preset, *one_step, **(chosen := with_model(name))))
    batch, replaces = batches[-1], name in REPLACING
    real = batch.get("valid", np.True_) & np.ones(batch.reward.shape, bool)
    assert np.isin(batch.env_reward[real], np.float32(paid)).all()
    part = (batch.reward - (0 if replaces else batch.env_reward))[real]
    assert part.std() > 0
    assert {"reward/env", f"reward/{name}"} <= task.ctx.metrics.keys()
    assert (f"reward/{name}/loss" in task.ctx.metrics) == (name != "pwil")
    if preset != "ppo":
        stored = buffer_.sample(100, np.random.default_rng(0))
        assert np.isin(stored.reward[stored.valid] if "valid" in stored else stored.reward, np.float32(paid)).all()
    buffer_, chosen["reward_model"]["weight"] = ReplayBuffer(100), 0
    assert weights != trained(brief(preset, *one_step, **chosen))[0]


WITH_REPLAY = " ".join(name for name in MODELS if name not in ON_POLICY)
BRIEF = ("run.compile=false", "env.num_envs=2", "run.env_steps=100", "eval.episodes=1", "policy.learn.batch_size=8")
PPO = ("ppo", *BRIEF, "policy.collect.steps_per_env=7", "policy.learn.epochs=1")
DQN = ("dqn", *BRIEF, "policy.collect.steps_per_env=7", "policy.learn.warmup_steps=20")
DQN += ("policy.learn.updates_per_step=0.1", "replay.size=60")
POLE = partial(gym.make, "CartPole-v1")


@pytest.mark.parametrize(("settings", "names"), [(PPO, " ".join(MODELS)), (DQN, WITH_REPLAY)], ids=["ppo", "dqn"])
def test_a_run_with_all_the_models_resumes_exactly(settings, names):
    """Each one's part and loss is among the metrics, which must be the same too."""
    assert_stops_change_nothing(*settings, stops=(1, 4), **with_model(names, POLE))


def test_a_collector_never_builds_a_model(monkeypatch):
    monkeypatch.setattr(make, "_make", lambda *_: pytest.fail("a model was built"))
    cfg = brief("ppo", **with_model(" ".join(MODELS)))
    with Task().start() as task:
        task.add_role(Role.COLLECTOR)
        assert make_reward_model(cfg, make_envs(cfg)) is not None


def test_collectors_feed_models_that_follow_episodes(workers):
    result = treadle.train(*DQN, "run.collectors=2", "run.env_steps=200", **with_model("ngu pwil", POLE))
    assert rows_of(result.run_dir)[-1].keys() >= {"reward/ngu", "reward/pwil"}


@pytest.mark.parametrize("action_space", [spaces.Dict(arm=ARM, tool=THREE), ARM], ids=["mixed", "box"])
def test_dicts_and_images_work_where_the_method_allows(action_space):
    seen = spaces.Dict(camera=spaces.Box(0, 255, (8, 8, 1), np.uint8), place=VECTOR)
    if action_space is ARM:
        seen = spaces.Dict(place=VECTOR, room=THREE)
    env = partial(Strict, seen, action_space)
    names = [name for name in MODELS if action_space is ARM or name not in ("pwil", "pdeil")]
    chosen = with_model(" ".join(names), env)
    metrics = trained(brief("ppo", **chosen), env)[2].ctx.metrics
    assert all(np.isfinite(metrics[f"reward/{name}"]).all() and any(metrics[f"reward/{name}"]) for name in names)
    for name in set(MODELS) - set(names):
        with pytest.raises(ConfigError, match=f"{name} measures distances.*images"):
            trained(brief("ppo", reward_model=name, data=chosen["data"]), env)


def ten(batch):
    return np.full(len(batch["reward"]), 10.0)


def doubled(batch):
    batch.reward *= 2


@pytest.mark.parametrize(
    "group",
    [
        [{"type": ten, "weight": 0.5}, {"type": doubled, "weight": [[0, 0], ["100%", 100]]}],
        {"type": [ten, doubled], "weight": [0.5, [[0, 0], [1000, 100]]]},
        {"type": [ten, doubled], "ten.weight": 0.5, "doubled": {"weight": [[0, 0], [1000, 100]]}},
    ],
)
def test_a_list_combines_with_weights(group):
    _, batches, task = trained(brief("ppo", "run.env_steps=1000", reward_model=group), iterations=1)
    assert batches[0].reward == pytest.approx(batches[0].env_reward * (1 + 2) + 5, abs=1e-5)  # 20 steps are 2%
    assert task.ctx.metrics["reward/ten"] == [5]


def test_one_model_that_replaces_takes_out_the_environments_reward_alone():
    group = [{"type": doubled}, {"type": ten, "mode": "replace"}]
    batch = trained(brief("ppo", reward_model=group), iterations=1)[1][0]
    assert batch.reward == pytest.approx(batch.env_reward + 10)
    assert batch.bonus == pytest.approx(batch.env_reward)


def test_a_learned_reward_is_used_frozen_in_another_run_which_then_needs_neither_that_run_nor_its_data(tmp_path):
    names = [name for name in MODELS if not BUILT_IN[name].follows_episodes]
    treadle.train(*PPO, out="first", **with_model(" ".join([*names, "pwil"]), POLE))
    learned = checkpoint.load(checkpoint.latest(tmp_path / "first"))["parts"]["reward_model"]
    (tmp_path / "data.npz").unlink()
    for name in names:
        cfg = brief("dqn", "policy.nstep=1", reward_model={"type": "saved", "run": "first", "model": name})
        _, batches, task = trained(cfg, POLE)
        assert np.ptp(batches[-1].reward) > 0
        assert (batches[-1].bonus == 0).all() == (name in REPLACING)  # it replaces or adds as it did there
        torch.testing.assert_close(
            *map(arrays_in, (stateful_parts(task.pipeline)["reward_model"].state_dict()["state"], learned[name]))
        )
    for model, env, message in [
        ("pwil", POLE, "pwil learns no reward"),
        (None, POLE, "Choose one with reward_model.model"),
        ("gail", ENV, "with the observation_space"),
    ]:
        with pytest.raises(ConfigError, match=message):
            trained(brief("dqn", reward_model={"type": "saved", "run": "first", "model": model}), env)
    treadle.train(*DQN, out="second", reward_model={"type": "saved", "run": "first", "model": "gail"})
    with pytest.raises(ConfigError, match="reward_model.run cannot change"):
        treadle.train(None, "reward_model.run=second", resume="second")
    shutil.rmtree("first")
    assert treadle.train(None, "run.env_steps=130", resume="second").env_steps >= 130


class Prepared:
    learned = 0.0

    def prepare(self):
        self.pay = 2 * self.learned

    def estimate(self, batch):
        return np.full(len(batch["reward"]), self.pay)

    def state_dict(self):
        return {"learned": 3.0}

    def load_state_dict(self, state):
        self.learned = state["learned"]


def test_your_own_model_is_prepared_before_it_is_used_frozen(monkeypatch):
    treadle.train(*PPO, "run.env_steps=14", out="first", reward_model=Prepared)
    cfg = brief("ppo", reward_model={"type": "saved", "run": "first"})
    assert (trained(cfg, POLE, iterations=1)[1][0].bonus == 6).all()
    monkeypatch.setattr(Prepared, "records_columns", True, raising=False)
    with pytest.raises(ConfigError, match="cannot be frozen"):
        trained(cfg, POLE)


def arrays_in(state):
    return {path: torch.as_tensor(each) for path, each in leaves(state) if isinstance(each, np.ndarray | torch.Tensor)}


def test_changed_demonstrations_stop_a_resume():
    treadle.train(*PPO, out="run", **with_model("gail", POLE))
    saved(played(POLE(), 6, seed=1))
    with pytest.raises(ConfigError, match="has changed since the run began"):
        treadle.train(None, "run.env_steps=200", resume="run")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("dqn reward_model.type=guided-cost", "guided-cost cannot work under dqn: it needs the probability"),
        ("sac reward_model.type=airl", "airl cannot work under sac: it needs the probability"),
        ("cql reward_model.type=preferences", "preferences cannot work under cql"),
        ("cql reward_model.type=gail", "gail cannot work under cql"),
        ("dqn-her-bitflip reward_model.type=pwil", "her cannot relabel"),
        ("ppo reward_model.type=gail", "Set data.source"),
        ("ppo reward_model.type=rnd data.source=a.npz", "data.source would have no effect"),
        ("ppo reward_model.type=[rnd,icn]", "unknown model 'icn'. Did you mean"),
        ("ppo reward_model.type=[rnd,none]", "none by itself"),
        ("ppo reward_model.type=[rnd,rnd]", "a name of its own"),
        ("ppo reward_model.type=[rnd,icm] reward_model.weight=0.5", "one weight or schedule for each of 2"),
        ("ppo reward_model.type=[rnd,icm] reward_model.weight=[[0,1],[9,0]]", "one weight or schedule for each"),
        ("ppo reward_model.type=[rnd,icm] reward_model.features=3", "under one of their names"),
        ("ppo reward_model.type=[rnd,icm] reward_model.icm.feature=3", "reward_model.icm.feature: no such"),
        ("ppo reward_model.type=drex reward_model.noise_levels=[0,0.05]", "at least 0.1 apart"),
        ("ppo reward_model.type=[rnd,icm] reward_model.rnd.type=ngu", "rnd.type would have no effect"),
        ("ppo reward_model.type=[rnd,icm] reward_model.rnd=3 reward_model.weight=[1,2]", "should be a group"),
        ("ppo reward_model.type=saved", "reward_model.run"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(ConfigError, match=message):
        treadle.train(*settings.split())
