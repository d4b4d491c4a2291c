"""VDN and QMIX on hand-worked numbers."""

import math
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from pettingzoo.test import parallel_api_test, parallel_seed_test
from torch import nn

import treadle
from engine import Columns, ConfigError, Task, WiringError
from engine.compiler.native.building import missing_compiler
from engine.envs.multi_agent import AgentSpaces
from middleware import team_joiner
from policies import QMIXPolicy, VDNPolicy
from policies.core.agent_assignment import AgentAssignment
from tests.learning.checks import logged
from tests.multi_agent.games import NUMBER, Turns, Unlike, Visits, comings_and_goings
from tests.multi_agent.parts import collecting, config
from tests.multi_agent.test_front_door import REPLAY, SHORT
from tests.policies.execution.test_tuned_path import compiled_calls  # noqa: F401
from tests.policies.test_algorithms import TWO, set_line
from tests.resume.stopping import assert_stops_change_nothing
from treadle.envs import with_agent_id
from treadle.games import foraging, two_step
from treadle.inference.saved import evaluate_run
from treadle.training import use_recipe

SHARED = "agents.mapping=shared"


def pair(kind, cfg=None, space=NUMBER, **options):
    seat = AgentAssignment("shared", ("a", "b"), dict.fromkeys("ab", AgentSpaces(space, TWO)), False)
    return kind(space, TWO, {"model": {"hidden_sizes": []}, **(cfg or {})}, seat=seat, **options)


def one_step(present=(True, True), next_present=(True, True)):
    seen = np.float32([[[1], [2]]])
    rows = Columns(obs=seen, next_obs=10 * seen, action=np.array([[0, 1]]), reward=np.float32([4]))
    return Columns(rows, discount=np.float32([0.5]), present=np.array([present]), next_present=np.array([next_present]))


@pytest.mark.parametrize(
    ("cfg", "who", "error"),
    [
        ({}, {}, 4 + 0.5 * (13 + 23) - (2 + 4)),
        ({"double": False}, {}, 4 + 0.5 * (15 + 25) - (2 + 4)),
        ({}, {"next_present": (False, True)}, 4 + 0.5 * 23 - (2 + 4)),
        ({}, {"present": (True, False), "next_present": (True, False)}, 4 + 0.5 * 13 - 2),
    ],
)
def test_vdn_fits_the_sum_over_those_who_are_present(cfg, who, error):
    policy = pair(VDNPolicy, cfg)
    set_line(policy.model.body, [1, 2], weight=1)
    set_line(policy.target.body, [5, 3], weight=1)
    assert policy.compute_gradients(one_step(**who))[1]["loss"] == error**2


@torch.no_grad()
def set_mixer(mixer, value):
    """One hidden unit, elu(2 q_a + 3 q_b + the state's sum - 22). It counts by half, and `value` is added."""
    for weight in mixer.parameters():
        weight.zero_()
    mixer.hidden_weights.layers[1].bias.copy_(torch.tensor([-2, 3]))
    mixer.hidden_bias.weight.fill_(1)
    mixer.hidden_bias.bias.fill_(-22)
    mixer.output_weights.layers[1].bias.fill_(-0.5)
    mixer.state_value.layers[1].bias.fill_(value)


@pytest.mark.parametrize(("next_present", "hidden"), [((True, True), 26 + 69 + 30 - 22), ((False, True), 69 + 20 - 22)])
def test_qmix_mixes_by_absolute_weights_and_bootstraps_through_the_targets_mixer(next_present, hidden):
    policy = pair(QMIXPolicy, {"mixer": {"size": 1}})
    set_line(policy.model.body, [1, 2], weight=1)
    set_line(policy.target.body, [5, 3], weight=1)
    set_mixer(policy.model.mixer, 1)
    set_mixer(policy.target.mixer, 7)
    stats = policy.compute_gradients(one_step(next_present=next_present))[1]
    q, next_value = 0.5 * math.expm1(4 + 12 + 3 - 22) + 1, 0.5 * hidden + 7
    assert [stats["q"], stats["next_value"], stats["loss"]] == pytest.approx(
        [q, next_value, (4 + next_value / 2 - q) ** 2]
    )


def test_the_mixed_value_never_falls_as_an_agents_rises():
    values = (5 * torch.randn(200, 2)).requires_grad_()
    mixed = pair(QMIXPolicy).model.mixer(values, 3 * torch.randn(200, 2, 1), torch.ones(200, 2, dtype=torch.bool))
    slopes = torch.autograd.grad(mixed.sum(), values)[0]
    assert slopes.min() >= 0 < slopes.std()


@pytest.mark.parametrize(
    ("ends", "stays", "team"),
    [
        (("terminated", "truncated"), [[1, 1], [0, 1], [0, 1], [1, 1]], "truncated"),
        (("truncated", "terminated"), [[1, 1], [0, 1], [0, 0], [1, 1]], "terminated"),
    ],
)
def test_a_teams_episode_ends_with_its_last_agents(ends, stays, team):
    cfg = config("vdn", partial(Visits, {"a": (0, 2, ends[0]), "b": (0, 3, ends[1])}), SHARED, "env.num_envs=2")
    with collecting(cfg) as run:
        kept = run.keep("shared", "trajectories", team_joiner(cfg, run.policies["shared"]))
        run.task.run(max_step=1)
    rows = {name: column[:, 1].squeeze().tolist() for name, column in kept[0].items()}
    assert rows["obs"] == [[0, 10], [1, 11], [0, 12], [0, 10]]
    assert (rows["present"], rows["next_present"]) == ([[1, 1], [1, 1], [0, 1], [1, 1]], stays)
    assert rows["reward"] == [1, 5, 0.5, 1]
    assert {end: rows[end] for end in ends} == {end: [0, 0, end == team, 0] for end in ends}
    assert rows["discount"] == [0.5, 0.5, 0.5 * (team == "truncated"), 0.5]


@pytest.mark.parametrize("steps", [1, 2, 3])
def test_a_newcomer_is_part_of_the_state_that_it_joins_wherever_the_fragment_ends(steps):
    cfg = config("vdn", partial(Visits, {"a": (0, 4, "terminated"), "b": (2, 4, "terminated")}), SHARED, steps=steps)
    with collecting(cfg) as run:
        kept = run.keep("shared", "trajectories", team_joiner(cfg, run.policies["shared"]))
        run.task.run(max_step=4)
    rows = {name: np.concatenate([each[name][each["valid"]] for each in kept])[:4] for name in kept[0]}
    assert rows["present"].tolist() == [[1, 0], [1, 0], [1, 1], [1, 1]]
    assert rows["next_present"].tolist() == [[1, 0], [1, 1], [1, 1], [0, 0]]
    assert rows["next_obs"][:2].squeeze().tolist() == [[1, 0], [2, 12]]


@pytest.mark.skipif(missing_compiler() is not None, reason="needs a C++ compiler")
@pytest.mark.parametrize("kind", [VDNPolicy, QMIXPolicy])
def test_compiled_equals_eager(kind, compiled_calls):  # noqa: F811
    space, rng = spaces.Dict(place=NUMBER, action_mask=spaces.MultiBinary(2)), np.random.default_rng(0)
    cfg = {"learn": {"batch_size": 8, "adam_epsilon": 1e-5, "target_period": 2, "target_period_unit": "updates"}}
    eager, compiled = (pair(kind, cfg, space, seed=0, compile=mode) for mode in (False, True))
    for _ in range(4):
        batch = Columns(action=rng.integers(2, size=(8, 2)), reward=rng.random(8, "f"), discount=rng.random(8, "f"))
        for time in ("", "next_"):
            batch[f"{time}obs"] = Columns(place=rng.random((8, 2, 1), "f"), action_mask=rng.integers(2, size=(8, 2, 2)))
            batch[f"{time}present"] = rng.random((8, 2)) < 0.8
        torch.testing.assert_close(eager.learn_on_batch(batch), compiled.learn_on_batch(batch), rtol=1e-3, atol=2e-5)
    torch.testing.assert_close(eager.get_weights(), compiled.get_weights(), rtol=0, atol=2e-5)
    assert len(compiled_calls) == 4


def test_a_changing_team_resumes_exactly_from_two_collectors(workers):
    own = [SHARED, "run.collectors=2", "run.lockstep=true", "run.env_steps=96", "replay.prioritized=true"]
    own += ["env.wrappers=treadle.envs:with_agent_id", "policy.normalize.observations=true"]
    assert_stops_change_nothing("qmix", *SHORT, *REPLAY, *own, env=comings_and_goings, stops=(3,))
    assert "eval_return/a" in evaluate_run(Path("stopped"), None, None)


def test_a_team_plays_beside_an_agent_of_another_algorithm():
    own = {"mapping": {"team": ["a", "b"], "rest": "*"}, "policies": {"rest": {"type": "a2c"}}}
    settings = [each for each in SHORT if "mapping" not in each]
    result = treadle.train("vdn", *settings, *REPLAY, env=comings_and_goings, agents=own, progress=False)
    assert logged(result, "train/q/team")


def layers(observation_space, action_space):
    return nn.Sequential(nn.Linear(1, 2))


@pytest.mark.parametrize(
    ("env", "settings", "words"),
    [
        (Visits, ["agents.mapping=separate"], "two or more agents that share one policy"),
        (Unlike, [], "two or more agents that share one policy"),
        (Turns, [], "take turns"),
        (partial(Visits, boxes=True), [], "needs a Discrete"),
        (Visits, ["policy.nstep=2"], "policy.nstep"),
        (Visits, ["reward_model.type=rnd"], "reward_model pays one agent"),
        (Visits, [f"policy.model.type={__name__}:layers", "policy.model.norm=none"], "nn.Sequential"),
    ],
)
def test_what_cannot_work_is_refused_by_name(env, settings, words):
    with pytest.raises(ConfigError, match=words), Task().start(cfg := config("qmix", env, SHARED, *settings)):
        use_recipe(cfg)


def test_single_agents_rows_name_the_missing_stage():
    batch = one_step()
    del batch["present"]
    with pytest.raises(WiringError, match="team_joiner"):
        pair(VDNPolicy).learn_on_batch(batch)


@pytest.mark.parametrize(
    "make", [two_step.parallel_env, foraging.parallel_env, lambda: with_agent_id(foraging.Foraging())]
)
def test_the_games_keep_to_pettingzoos_interface(make):
    parallel_api_test(make())
    parallel_seed_test(make)


def test_an_agents_id_is_its_place_among_all():
    assert with_agent_id(Visits()).reset()[0] == {
        "a": {"observation": [0], "agent_id": 0},
        "b": {"observation": [10], "agent_id": 1},
    }


def test_food_needs_as_many_agents_as_its_level():
    env = foraging.parallel_env(agents=2, foods=2, size=3)
    env.reset(seed=0)
    env.places[:], env.food[:], env.levels[:], env._total = [[0, 0], [0, 2]], [[0, 1], [1, 1]], [2, 1], 3
    obs, rewards, *_ = env.step({"agent_0": 4, "agent_1": 0})
    assert (rewards["agent_0"], (2 * obs["agent_1"]).tolist()) == (0, [0, -1, 1, -1, 2, 1, 0, -1])
    assert env.step({"agent_0": 0, "agent_1": 3})[1] == dict.fromkeys(env.possible_agents, 2 / 3)
    _, rewards, terminations, *_ = env.step({"agent_0": 2, "agent_1": 0})
    assert (rewards["agent_1"], terminations["agent_1"], env.agents) == (1 / 3, True, [])
