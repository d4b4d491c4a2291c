"""Who plays in self-play, and whose rows are kept."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from engine import ConfigError, Task, TreadleError, WiringError, make_agent_envs, make_envs
from engine.data.batch import to_arrays
from middleware import MatchCollector, SelfPlayCollector
from policies import PolicyGroup, build_policy
from tests.multi_agent.games import NUMBER, Parallel, Turns, Visits, comings_and_goings
from tests.multi_agent.parts import config
from tests.multi_agent.test_front_door import REPLAY, SHORT
from tests.resume.stopping import assert_stops_change_nothing
from treadle import load_config, train
from treadle.training import use_recipe

SHARED = "agents.mapping=shared"
SaysItsWeight = build_policy(
    "SaysItsWeight",
    make_model=lambda policy: nn.Linear(1, 1),
    action_sampler_fn=lambda policy, step: {"action": step.obs * 0 + policy.model.bias},
    update_fn=lambda policy, batch: None,
)


class Hears(Parallel):
    """Each agent is paid the number that the next one says."""

    def __init__(self, agents="ab", steps=1):
        self.spaces, self.steps = dict.fromkeys(agents, (NUMBER, NUMBER)), steps

    def reset(self, seed=None, options=None):
        self.agents, self.time = self.possible_agents, 0
        return dict.fromkeys(self.agents, np.zeros(1, np.float32)), {}

    def step(self, actions):
        self.time += 1
        rewards = dict(zip(actions, np.roll(np.ravel(list(actions.values())), -1), strict=True))
        self.agents = [] if self.time == self.steps else self.agents
        obs, ends = dict.fromkeys(actions, np.zeros(1, np.float32)), dict.fromkeys(actions, not self.agents)
        return obs, rewards, ends, dict.fromkeys(actions, False), {}


def played(env, iterations, *settings, steps=50, collector=SelfPlayCollector, **kwargs):
    """Each iteration's fragments and returns against the pool. In iteration i, the present weights say i."""
    cfg, seen = config("a2c", env, "env.num_envs=2", *settings, steps=steps), []
    with Task().start(cfg) as task:
        envs = make_agent_envs(cfg)
        policies = PolicyGroup(envs, cfg, lambda *spaces, seat: SaysItsWeight(*spaces[:2], seat=seat))

        @torch.no_grad()
        def age(ctx):
            for policy in policies.values():
                policy.model.bias.fill_(len(seen))

        def keep(ctx):
            seen.append((to_arrays(ctx.trajectories), ctx.metrics.pop("collect/return_against_pool", [])))

        for each in (age, collector(cfg, policies, envs, **kwargs), keep):
            task.use(each)
        task.run(max_step=iterations)
    return seen


def test_one_side_meets_the_latest_snapshots_and_only_its_rows_are_kept():
    fragments, returns = played(Hears, 6, SHARED, every=200, size=2, past_share=1)[-1]
    rows = fragments.shared
    assert set(rows.action[rows.valid].ravel()) == {5}
    assert set(rows.reward[rows.valid]) == {2, 4}  # those of 0, 2 and 4 that the pool still has
    assert (rows.valid.reshape(50, 2, 2).sum(2) == 1).all()
    assert 30 < rows.valid[:, ::2].sum() < 70
    assert returns == rows.reward[rows.valid].tolist()


@pytest.mark.parametrize(("share", "fewest", "most"), [(0, 0, 0), (0.25, 30, 70)])
def test_in_the_other_episodes_both_sides_learn(share, fewest, most):
    fragments, returns = played(Hears, 2, SHARED, steps=100, past_share=share)[-1]
    assert fewest <= len(returns) <= most
    assert fragments.shared.valid.sum() == 400 - len(returns)


def test_an_opponent_plays_its_episode_out_after_it_has_left_the_pool():
    seen = played(partial(Hears, steps=4), 8, SHARED, steps=1, every=1, size=1, past_share=1)
    assert [each.shared.reward[each.shared.valid].tolist() for each, _ in seen[4:]] == [[3, 3]] * 4


@pytest.mark.parametrize(
    ("mapping", "sides"), [("shared", [["a", "b"], ["c"]]), ("{pair: [a, b], single: c}", None)], ids=["given", "usual"]
)
def test_a_side_plays_by_the_same_weights(mapping, sides):
    fragments, _ = played(partial(Hears, "abc"), 2, f"agents.mapping={mapping}", past_share=1, sides=sides)[-1]
    valid = np.concatenate([each.valid.reshape(100, -1) for each in fragments.values()], 1)
    assert np.unique(valid, axis=0).tolist() == [[0, 0, 1], [1, 1, 0]]


def test_a_users_collector_chooses_each_opponent():
    ended = []

    class FirstWeightsPlayB(MatchCollector):
        def opponent(self, env, agent):
            return 0 if (env, agent) == (1, "b") else None

        def weights_of(self, opponent):
            return {"shared": self.policies["shared"].get_weights()}  # asked once, in the first iteration

        def on_episode_end(self, env, returns):
            ended.append((env, returns))

    fragments, _ = played(Hears, 3, SHARED, steps=1, collector=FirstWeightsPlayB)[-1]
    assert fragments.shared.valid.tolist() == [[True, True, True, False]]
    assert ended[-2:] == [(0, {"a": 2, "b": 2}), (1, {"a": 0, "b": 2})]


@pytest.mark.parametrize("weights", [None, {"bias": torch.zeros(1)}, {"shared": {}}])
def test_an_opponent_needs_all_its_weights(weights):
    members = {"opponent": lambda *_: 0, "weights_of": lambda *_: weights}
    with pytest.raises(TreadleError, match=r"Mine.weights_of\(0\) lacks weights of the policy 'shared'"):
        played(Hears, 1, SHARED, collector=type("Mine", (MatchCollector,), members))


def test_the_base_of_such_collectors_is_no_stage_for_a_config():
    with pytest.raises(ConfigError, match="MatchCollector is no stage"):
        train("mappo", "stages.match={type: MatchCollector, replace: StepCollector}")


def test_self_play_is_refused_where_there_is_one_agent():
    with (
        pytest.raises(WiringError, match="SelfPlayCollector needs several agents"),
        Task().start(cfg := load_config("a2c")),
    ):
        SelfPlayCollector(cfg, None, make_envs(cfg))


def self_play(**kwargs):
    return {"self_play": {"type": "SelfPlayCollector", "replace": "StepCollector", "kwargs": kwargs}}


def test_opponents_with_a_memory_resume_exactly_in_mid_game():
    memory = ("policy.model.memory_size=4", "policy.sequence={length: 2, burn_in: 1}", SHARED)
    stages = self_play(every=8, size=2, past_share=0.8)
    assert_stops_change_nothing("r2d2", *SHORT, *REPLAY, *memory, env=Turns, stages=stages, stops=(3, 5))


def test_each_collectors_pool_resumes_exactly(workers):
    own = ("run.collectors=2", "run.env_steps=160", "policy.normalize.observations=true", SHARED)
    stages = self_play(every=16, size=3, sides=[["a", "c"], ["b", "d"]])
    assert_stops_change_nothing("a2c", *SHORT, *own, env=comings_and_goings, stages=stages, stops=(6,))


@pytest.mark.parametrize("sides", [[["a", "b"]], [["a"], ["c"]], [["a"], ["a", "b"]], [["a", "b"], []]])
def test_sides_must_share_out_the_agents(sides):
    cfg = config("a2c", Visits, stages=self_play(sides=sides))
    with pytest.raises(ConfigError, match="two sides or more, with each of a, b in one"), Task().start(cfg):
        use_recipe(cfg)
