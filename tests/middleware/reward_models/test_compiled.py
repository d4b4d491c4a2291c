"""Compiled reward models and dynamics models give what eager ones do, whatever the row count."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from engine import Columns, Task, TreadleError, make_batch
from engine.compiler.native.building import missing_compiler
from middleware import ImitationRewardModel, LearnedRewardModel, make_reward_model, row_wise
from middleware.model_based.dynamics import DynamicsEnsemble
from middleware.model_based.settings import DynamicsSettings
from tests.recordings import saved
from treadle import load_config

pytestmark = pytest.mark.skipif(missing_compiler() is not None, reason="needs a C++ compiler")

BOX = spaces.Box(-9, 9, (2,))
ENVS = SimpleNamespace(observation_space=BOX, action_space=spaces.Discrete(2))
SMALL = {"hidden_sizes": [3]}


def rows(count, seed=0):
    rng = np.random.default_rng(seed)
    obs, after = rng.normal(seed, 1 + seed, (2, count, 2)).astype(np.float32)
    ends = np.arange(count) % 5 == 4
    flags = {"terminated": ends, "truncated": ends & False, "valid": ends | True}
    return Columns(flags, obs=obs, next_obs=after, action=rng.integers(2, size=count), reward=obs[:, 0].copy())


def made(kind, compile, **settings):
    expert, data = rows(20, seed=1), {}
    if kind in ("gail", Drawing):
        arrays = {"observations": expert.obs, "next_observations": expert.next_obs, "actions": expert.action}
        data["data"] = saved({**arrays, "terminals": expert.terminated})
    cfg = load_config("ppo", run={"compile": compile}, reward_model={"type": kind, **settings}, **data)
    with Task().start(cfg):
        return make_reward_model(cfg, ENVS)


def used(model, counts):
    """Its estimates and losses, as its scales and weights move."""
    results = []
    for seed, count in enumerate(counts):
        batch = rows(count, seed)
        if hasattr(model, "observe"):
            model.observe(make_batch({name: column[:, None] for name, column in batch.items()}))
        results.append((model.estimate(make_batch(batch)), model.update(make_batch(batch))))
    return results


def compiled_sizes(model):
    return {name: sorted(sizes.compiled) for name, sizes in model._plan.sizes.items() if model._plan.allows(name)}


class Line(LearnedRewardModel):
    def make_networks(self):
        return {"line": nn.Linear(2, 1)}

    def compute_reward(self, rows):
        reward = self.networks.line(rows.obs)[:, 0]
        return reward - reward.mean()

    def compute_loss(self, rows):
        return (self.compute_reward(rows) - rows.reward).square().mean()


class Drawing(ImitationRewardModel):
    make_networks, compute_reward = Line.make_networks, Line.compute_reward

    def compute_loss(self, rows):
        return self.compute_reward(self.sample_demonstrations(4)).square()


@pytest.mark.parametrize(
    ("kind", "settings"), [("rnd", SMALL), ("icm", SMALL), ("gail", {**SMALL, "gradient_penalty": 1})]
)
def test_padded_rows_count_for_nothing(kind, settings):
    compiled, eager = made(kind, True, **settings), made(kind, False, **settings)
    counts = [7, 8, 5, 6, 7, 5]  # the last three come after the checks against eager torch
    torch.testing.assert_close(used(compiled, counts), used(eager, counts), rtol=1e-3, atol=1e-5)
    assert compiled_sizes(compiled).items() >= {"compute_reward": [8], "update": [8]}.items()


def test_a_users_model_is_compiled_unpadded_and_resumes_exactly():
    compiled, resumed, counts = made(Line, True), made(Line, True), [7, 6, 7, 7]
    torch.testing.assert_close(used(compiled, counts), used(made(Line, False), counts), rtol=1e-3, atol=1e-5)
    assert compiled_sizes(compiled) == {"compute_reward": [7], "update": [7]}
    resumed.load_state_dict(compiled.state_dict())
    torch.testing.assert_close(used(resumed, counts[1:]), used(compiled, counts[1:]), rtol=0, atol=0)
    assert compiled_sizes(resumed) == compiled_sizes(compiled)


def test_a_number_that_changes_across_a_resume_makes_it_eager_as_it_would_have(said):
    class Fading(Line):
        share = 1.0

        def compute_reward(self, rows):
            return self.share * Line.compute_reward(self, rows)

    straight, same, resumed = (made(Fading, True) for _ in range(3))
    used(straight, [7])
    for model in (same, resumed):
        model.load_state_dict(straight.state_dict())
    straight.share = resumed.share = 0.9
    torch.testing.assert_close(used(resumed, [7]), used(straight, [7]), rtol=0, atol=0)
    used(same, [7])
    assert [len(compiled_sizes(each)) for each in (straight, resumed, same)] == [0, 0, 2]
    assert sum(said("it reads `Fading.share`, which has changed")) == 4


def test_a_loss_that_draws_its_own_rows_runs_eagerly_and_says_where(said):
    tried, eager = made(Drawing, True), made(Drawing, False)
    assert [tried.update(rows(7)) for _ in range(2)] == [eager.update(rows(7)) for _ in range(2)]
    line = Drawing.compute_loss.__code__.co_firstlineno + 1
    assert sum(said(f"it draws from `Drawing.rng`, which compiled code would not (line {line} of")) == 1


def test_a_model_can_refuse_to_be_compiled():
    model = made(Line, True)
    model.compile = False
    used(model, [7])
    assert compiled_sizes(model) == {}


def test_a_row_wise_loss_needs_a_number_for_each_row():
    model = made(Line, True)
    model.compute_loss = row_wise(lambda rows: Line.compute_loss(model, rows))
    with pytest.raises(TreadleError, match=r"one number for each of 8 rows \(got shape \[\]\)"):
        model.update(rows(7))


def test_a_checkpoint_from_before_they_were_compiled_loads():
    old, new = made("rnd", False, **SMALL), made("rnd", True, **SMALL)
    used(old, [7, 7])
    new.load_state_dict({name: part for name, part in old.state_dict().items() if name != "compiled"})
    torch.testing.assert_close(new.estimate(rows(7)), old.estimate(rows(7)))


def test_a_compiled_dynamics_model_fits_as_an_eager_one():
    settings = DynamicsSettings(members=2, elites=1, hidden_sizes=(3,), batch_size=4, max_updates=10)
    ensembles = []
    for mode in (True, False):
        with Task().start({"run": {"compile": mode}}):
            ensembles.append(DynamicsEnsemble(BOX, ENVS.action_space, settings, 0, np.random.default_rng(0)))
    compiled, eager = (each.fit(rows(20), rows(5, seed=1)) for each in ensembles)
    assert (compiled, compiled_sizes(ensembles[0])) == (pytest.approx(eager, rel=1e-4), {"update": [8]})
