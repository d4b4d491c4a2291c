"""What imitation pays for an episode's end."""

import math
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import treadle
from engine import checkpoint, make_batch
from engine.data.columns import Columns
from middleware import make_reward_model
from middleware.reward_models.absorbing import AbsorbingState
from tests.middleware.reward_models.test_by_hand import LN2, LN3, model, set_line, side_by_side, steps
from tests.middleware.reward_models.test_contract import DQN, PPO, quick
from tests.recordings import played, saved
from tests.resume.stopping import assert_stops_change_nothing


class Corridor(gym.Env):
    """Action 1 steps toward the exit, and action 0 waits. Each step costs 1."""

    observation_space, action_space = spaces.Box(0, 3, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = self.place = 0
        return np.float32([0]), {}

    def step(self, action):
        self.steps, self.place = self.steps + 1, self.place + int(action)
        return np.float32([self.place]), -1.0, self.place == 3, self.steps == 50, {}


def straight_out():
    return saved(played(Corridor(), 30, lambda obs: 1))


def gail(ending="terminals", **settings):
    """The expert ends every other row. The discriminator stays at D = 3/4, which pays ln 4."""
    ends = {"terminals": np.zeros(4, bool), ending: np.array([False, True] * 2)}
    made = model("gail", {"observations": [0, 1] * 2, **ends}, hidden_sizes=[], learning_rate=1e-12, **settings)
    made.prepare()
    set_line(made.networks.discriminator, 0, 0, 0, bias=LN3)
    return made


def paid(made, after):
    made.update(make_batch(after))
    return made.estimate(make_batch(steps([0, 1], ends=[1]))).tolist()


@pytest.mark.parametrize(("ends", "odds"), [([], 4), ([1, 3, 5], 1), ([0, 1, 2, 3, 4], 4 / 6)])
def test_each_row_is_paid_what_it_earns_over_the_absorbing_state(ends, odds):
    # In six rows the expert would terminate three times, and each side has one more visit.
    assert paid(gail(), steps([0] * 6, ends=ends)) == pytest.approx([2 * LN2 - math.log(1 + odds)] * 2)


def test_a_time_limit_leads_to_no_absorbing_state():
    cut = Columns(steps([0] * 6), truncated=np.ones(6, bool))
    assert paid(gail(), cut) == pytest.approx([math.log(4 / 5)] * 2)
    assert paid(gail("timeouts"), steps([0] * 6, ends=[1])) == pytest.approx([2 * LN2] * 2)


def test_absorbing_states_can_be_turned_off(said):
    assert paid(gail(absorbing=False), steps([0] * 6)) == pytest.approx([2 * LN2] * 2)
    assert not any(said("absorbing"))


def test_the_counts_forget_by_e_in_twenty_of_the_experts_episodes():
    state = AbsorbingState(torch.device("cpu"))
    state.expert_rate = 0.5
    state.count(torch.ones(40, dtype=torch.bool))
    state.count(torch.zeros(40, dtype=torch.bool))
    assert state.reward.item() == pytest.approx(math.log(1 + (20 / math.e + 21) / (40 / math.e + 1)))


def test_a_model_that_was_saved_with_no_absorbing_state_goes_on_without_and_says_so(said):
    state = gail().state_dict()
    del state["absorbing"]
    for _ in range(2):
        (resumed := gail()).load_state_dict(state)
        state = resumed.state_dict()
    resumed.prepare()
    assert paid(resumed, steps([0] * 6)) == pytest.approx([2 * LN2] * 2)
    assert sum(said("began without absorbing states")) == 1


@pytest.mark.parametrize("settings", [PPO, DQN], ids=["ppo", "dqn"])
def test_the_counts_resume_exactly_and_can_be_frozen(settings):
    chosen = {"env": Corridor, "data": straight_out(), "reward_model": quick("gail")}
    assert_stops_change_nothing(*settings, stops=(3,), **chosen)
    counts = checkpoint.load(checkpoint.latest(Path("stopped")))["parts"]["reward_model"]["absorbing"]
    assert counts["expert_rate"] == pytest.approx(1 / 3)
    frozen = make_reward_model(treadle.load_config("ppo", reward_model={"type": "saved", "run": "stopped"}), Corridor)
    frozen.prepare()
    frozen._model.networks.discriminator.layers[-1].weight.data.zero_()
    frozen._model.networks.discriminator.layers[-1].bias.data.zero_()
    odds = (counts["by_expert"] + 1) / (float(counts["by_policy"]) + 1)
    assert counts["by_expert"] > 1
    assert frozen.estimate(make_batch(steps([0]))).item() == pytest.approx(LN2 - math.log(1 + odds))


@pytest.mark.parametrize("kind", ["red", "pwil", "pdeil", "trex", "guided-cost"])
@pytest.mark.parametrize(("ending", "warnings"), [("terminals", 1), ("timeouts", 0)])
def test_the_other_models_name_their_bias_at_the_start_if_episodes_terminate(kind, ending, warnings, said):
    ends = {"terminals": np.zeros(4, bool), ending: np.array([False, True] * 2)}
    settings = {key: value for key, value in quick(kind).items() if key != "type"}
    model(kind, {"observations": [0, 1, 2, 3], "rewards": [0, 0, 1, 1], **ends}, **settings).prepare()
    assert sum(said(f"Episodes terminate here, and {kind}'s reward")) == warnings


def test_guided_cost_names_its_bias_once_the_policy_finds_a_way_to_terminate(said):
    survives = {"observations": [0, 1], "terminals": [0, 0], "timeouts": [0, 1]}
    guided = model("guided-cost", survives, clone_updates=1)
    for ends, warnings in [([], 0), ([0], 1), ([0], 1)]:
        guided.observe(side_by_side(Columns(steps([0], ends=ends), behaviour=np.zeros((1, 2), np.float32))))
        assert sum(said("pays for ending an episode early")) == warnings
