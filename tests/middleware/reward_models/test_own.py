"""A user's reward model comes through the same door as the built-in ones."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import treadle
from engine import ConfigError, Task, make_batch, make_envs
from middleware import ImitationRewardModel, LearnedRewardModel, RndRewardModel, make_reward_model
from tests.helpers import Counter, Spy, config, episode
from tests.middleware.reward_models.test_contract import POLE, PPO, demonstrations
from tests.recordings import played, saved
from tests.resume.stopping import assert_stops_change_nothing
from tests.roles.parts import rows_of

MODULE = "def tip(batch, size: float = 1.0):\n    return 0 * batch.reward + size\n"


def made(model, *assignments, policy=None, **kwargs):
    cfg = config("ppo", *assignments, reward_model={"type": model, "kwargs": kwargs})
    with Task().start():
        return make_reward_model(cfg, make_envs(cfg, env=Counter), policy=policy)


def scaled(batch, dataset, policy, observation_space, scale: float = 1.0):
    return scale * dataset.rows.reward.sum(), policy, observation_space.shape


class Named:
    def __init__(self, envs, dataset="mine.npz", device="mine", policy=None):
        self.given = envs.num_envs, dataset, device, policy

    def estimate(self, batch):
        return batch.reward


def test_a_function_gets_what_it_names_and_naming_the_dataset_loads_it():
    policy, source = Spy(), f"data.source={saved(played(Counter(3), 2))}"
    assert made(scaled, source, policy=policy, scale=0.5)(None) == (6, policy, (1,))
    with pytest.raises(ConfigError, match="needs the policy"):
        made(scaled, source)
    with pytest.raises(ConfigError, match="Set data.source"):
        treadle.train("ppo", reward_model=scaled)


def test_a_parameter_with_a_value_of_its_own_keeps_it():
    assert made(Named).given == (1, "mine.npz", "mine", None)
    assert made(Named, dataset="other.npz").given[1] == "other.npz"


@pytest.mark.parametrize(
    ("group", "message"),
    [
        ({"type": scaled, "kwargs": {"scal": 2}}, "reward_model.kwargs.scal: .*Did you mean 'scale'"),
        ({"type": scaled, "kwargs": {"scale": "big"}}, "reward_model.kwargs.scale: should be a number"),
        (["rnd", {"type": Named, "kwargs": {"size": 2}}], "reward_model.Named.kwargs.size: Named takes no such"),
        ({"type": lambda: 0}, r"it is called with \(batch"),
    ],
)
def test_mistakes_show_as_the_config_loads(group, message):
    with pytest.raises(ConfigError, match=message):
        treadle.load_config("ppo", reward_model=group)


def test_a_script_may_load_its_config_before_the_module_exists_but_not_train():
    assert treadle.load_config("ppo", reward_model="absent_module:Model").reward_model.type == "absent_module:Model"
    with pytest.raises(ConfigError, match="reward_model.type: cannot import 'absent_module'"):
        treadle.train("ppo", reward_model="absent_module:Model")


def test_a_packages_short_name_trains_and_the_run_opens_without_the_package(monkeypatch):
    (folder := Path("site/tips-1.dist-info")).mkdir(parents=True)
    (folder / "METADATA").write_text("Name: tips\nVersion: 1\n")
    (folder / "entry_points.txt").write_text("[treadle.reward_models]\ntip = tips_module:tip\n")
    Path("site/tips_module.py").write_text(MODULE)
    with monkeypatch.context() as installed:
        installed.syspath_prepend(str(Path("site").resolve()))
        with pytest.raises(ConfigError, match="Did you mean 'tip'"):
            treadle.load_config("ppo", "reward_model.type=tipp")
        result = treadle.train(*PPO, "run.env_steps=14", "reward_model.type=tip", "reward_model.kwargs.size=3")
    del sys.modules["tips_module"]
    assert rows_of(result.run_dir)[-1]["reward/tip"] == 3
    assert treadle.load(result.run_dir).act(np.zeros(4, np.float32)) in (0, 1)


class Line(LearnedRewardModel):
    def make_networks(self):
        return {"line": nn.Linear(1, 1), "spare": nn.Linear(1, 1)}

    def compute_reward(self, rows):
        return self.networks.line(rows.obs)[:, 0]


def test_a_learned_model_steps_by_its_learning_rate():
    model, batch = Line(config("ppo"), learning_rate=0.25), make_batch(episode([0], start=1))
    before = model.estimate(batch).item()
    model.optimize(model.compute_reward(batch).sum())  # Adam's first step moves the weight and the bias by the rate
    assert (model.name, model.estimate(batch).item()) == ("Line", pytest.approx(before - 0.5, abs=1e-5))
    next(model.networks.parameters()).requires_grad_(False)
    model.optimize(model.compute_reward(batch).sum())
    assert model.estimate(batch).item() == pytest.approx(before - 0.75, abs=1e-5)


def test_only_a_subclass_of_rnd_has_to_ask_for_the_device():
    class Asking(RndRewardModel):
        works_on_device = True

    kinds = Line, RndRewardModel, type("Plain", (RndRewardModel,), {}), type("Heir", (Asking,), {})
    assert [kind.works_on_device for kind in kinds] == [True, True, False, True]


class Rebuilder(ImitationRewardModel):
    def __init__(self, cfg, envs, width: int = 2):
        super().__init__(cfg, envs)
        self.width = width

    def make_networks(self):
        return {"coder": nn.Sequential(nn.Linear(self.feature_size, self.width), nn.Linear(self.width, 1))}

    def compute_reward(self, rows):
        return self.fitted.get("shift", 0) - self.networks.coder(self.features(rows).vector)[:, 0].square()

    def fit(self):
        return {"shift": self.optimize(-self.compute_reward(self.sample_demonstrations(4)).mean())}

    def update(self, batch):
        return self.optimize(-self.compute_reward(self.sample_demonstrations(4)).mean())


def test_an_imitation_model_gets_the_data_resumes_exactly_and_can_be_frozen():
    group = {"type": Rebuilder, "kwargs": {"width": 3}}
    assert_stops_change_nothing(*PPO, stops=(2,), reward_model=group, data=demonstrations(POLE))
    Path("data.npz").unlink()
    cfg = treadle.load_config("ppo", reward_model={"type": "saved", "run": "stopped"})
    with Task().start():
        frozen = make_reward_model(cfg, make_envs(cfg))
        assert frozen.replaces_reward
        assert frozen.estimate(make_batch({"obs": torch.ones(5, 4), "action": np.zeros(5, int)})).shape == (5,)
