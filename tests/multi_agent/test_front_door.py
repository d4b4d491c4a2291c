from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from pettingzoo.test import parallel_api_test, parallel_seed_test

import treadle
from engine import ConfigError, Task, TreadleError
from tests.learning.checks import logged
from tests.multi_agent.games import NUMBER, Turns, Unlike, Visits, comings_and_goings
from tests.multi_agent.parts import PLAIN, config
from tests.resume.stopping import assert_stops_change_nothing
from treadle.cli.collecting import collect
from treadle.games import arms, commons
from treadle.inference.saved import evaluate_run
from treadle.training import use_recipe

SHORT = [*PLAIN, "run.env_steps=60", "policy.collect.steps_per_env=4", "eval.episodes=2", "env.num_envs=2"]
SHORT += ["policy.model.hidden_sizes=[4]", "run.log_every=20"]
REPLAY = ["policy.learn.warmup_steps=10", "policy.learn.batch_size=4", "policy.learn.updates_per_step=0.2"]
STAY = (0, 2, "truncated")
MIXED = {
    "a": {"type": "dqn", "nstep": 2, "learn": {"warmup_steps": 10, "batch_size": 4, "updates_per_step": 0.2}},
    "b": {"type": "moa-a3c", "influence": {"memory_size": 2}, "learn": {"learning_rate": [[0, 0.1], ["100%", 0]]}},
    "c": {"type": "pg", "normalize": {"observations": True}},
}


def train(preset, env, *assignments, **overrides):
    return treadle.train(preset, *SHORT, *assignments, env=env, progress=False, **overrides)


def test_unlike_agents_train_load_and_evaluate():
    result = train("ca2c", Unlike, "agents.mapping=shared")
    team, env, folder = treadle.load(result.run_dir), Unlike(), Path(result.run_dir)
    teams = {name: seat.agents for name, seat in team.policy.seats.items()}
    assert teams == {"picker": ("picker",), "mover_0": ("mover.0", "mover.1")}
    obs, infos = env.reset(seed=0)
    while env.agents:  # the game checks each action
        actions = {name: team.act(obs[name], False, agent=name, **infos.get(name, {})) for name in env.agents}
        obs, *_, infos = env.step(actions)
    figures = evaluate_run(folder, None, None)
    assert figures["eval_return"] == result.eval_return == pytest.approx(figures["eval_return/mover.1"])
    assert logged(result, "agent_step")[-1] == 3 * result.env_steps
    for name, words in [(None, "several agents"), ("piker", "Did you mean")]:
        with pytest.raises(TreadleError, match=f"{words}.*picker"):
            team.act(obs["picker"], agent=name)
    with pytest.raises(ConfigError, match="no such agent"):
        evaluate_run(folder, None, None, env="tests.multi_agent.games:Visits")
    with pytest.raises(ConfigError, match="several agents"):
        collect([folder], 1)


def test_an_evaluation_that_is_cut_off_has_each_agents_return():
    figures = evaluate_run(Path(train("a2c", Visits, "eval.max_episode_steps=3").run_dir), None, None)
    assert [figures[f"eval_return{name}"] for name in ("/a", "/b", "")] == [6, 7, 6.5]


def test_a_critic_sees_agents_that_its_own_networks_settings_do_not_fit():
    class Watched(Unlike):
        def observation_space(self, agent):
            return spaces.Box(0, 255, (42, 42), np.uint8) if agent == "picker" else NUMBER

        def observe(self):
            return {agent: self.observation_space(agent).low for agent in self.agents}, {}

    with Task().start(cfg := config("ca2c", Watched, "agents.policies.picker.model.encoder=a3c")):
        policies = use_recipe(cfg, progress=False)
    seen = {name: [type(each).__name__ for each in policies[name].model.central_critic.encoders] for name in policies}
    assert seen["picker"] == ["A3CEncoder", "FlatEncoder", "FlatEncoder"]
    assert seen["mover_0"] == ["FlatEncoder", "A3CEncoder", "FlatEncoder"]


def test_loaded_agents_that_share_a_policy_each_have_a_memory():
    memory = ("policy.model.memory=gru", "policy.model.memory_size=4", "env.kwargs.boxes=true")
    team = treadle.load(train("mappo", Visits, "agents.mapping=shared", "policy.learn.epochs=1", *memory).run_dir)
    first, second, others = (team.act([1], agent=name) for name in "aab")
    team.reset()
    assert second != first == others == team.act([1], agent="a")


def test_policies_of_several_algorithms_resume_exactly():
    assert_stops_change_nothing("a2c", *SHORT, env=comings_and_goings, agents={"policies": MIXED}, stops=(2, 5))
    policies = treadle.load("stopped").policy
    assert [type(each).__name__ for each in policies.values()] == ["DQNPolicy", "MOAA3CPolicy", "PGPolicy", "A2CPolicy"]
    assert policies["b"].cfg.learn.learning_rate == [[0, 0.1], [60, 0]]


def test_a_move_that_awaits_its_outcome_resumes_exactly():
    memory = ("policy.model.memory_size=4", "policy.sequence={length: 2, burn_in: 1}")
    assert_stops_change_nothing("r2d2", *SHORT, *REPLAY, *memory, env=Turns, stops=(2, 3))


@pytest.mark.parametrize("lockstep", [True, pytest.param(False, marks=pytest.mark.learning)])
def test_policies_of_several_algorithms_train_from_two_collectors(lockstep, workers):
    mixed = MIXED if lockstep else {**MIXED, "c": {"type": "impala", "learn": {"batch_size": 4}}}
    result = train("a3c", comings_and_goings, "run.collectors=2", "run.env_steps=120", agents={"policies": mixed})
    untrained = train(
        "a3c", comings_and_goings, "run.env_steps=1", "policy.learn.learning_rate=0", agents={"policies": mixed}
    )
    before, after = (treadle.load(each.run_dir).policy for each in (untrained, result))
    moved = [not torch.equal(*(next(each[name].model.parameters()) for each in (before, after))) for name in "abcd"]
    assert moved == [True, True, True, False]


@pytest.mark.learning
@pytest.mark.parametrize("game", ["parallel", "turn-based"])
@pytest.mark.parametrize(
    "settings",
    [
        *["pg", "ppo", "a3c", "sil", "impala policy.learn.batch_size=4", "appo policy.learn.batch_size=4"],
        *["simple-q", "rainbow", "apex-dqn", "r2d2", "ngu", "sac", "dqn reward_model.type=icm"],
        *[
            "lin-ucb env.info_keys=[]",
            "lin-ts env.info_keys=[]",
            "ppo reward_model.type=rnd policy.normalize.rewards=true",
        ],
        *["ddpg env.kwargs.boxes=true", "td3 env.kwargs.boxes=true"],
    ],
)
def test_each_single_agent_algorithm_resumes_exactly(settings, game):
    preset, *own = settings.split()
    own += REPLAY * ("replay" in treadle.load_config(preset))
    usual = [each for each in SHORT if "hidden_sizes" not in each]
    assert_stops_change_nothing(preset, *usual, *own, env=comings_and_goings if game == "parallel" else Turns)


@pytest.mark.learning
@pytest.mark.parametrize("preset", ["ca2c", "mappo", "networked-pg", "moa-a3c", "moa-ppo", "moa-impala"])
def test_each_multi_agent_method_resumes_exactly_and_trains_from_two_collectors(preset, workers):
    own = ["policy.learn.batch_size=8"] * (preset in ("mappo", "moa-ppo", "moa-impala"))
    own += ["policy.learn.epochs=2"] * preset.endswith("ppo")
    assert_stops_change_nothing(preset, *SHORT, *own, env=comings_and_goings, stops=(2, 5))
    assert train(preset, comings_and_goings, *own, "run.collectors=2", "run.env_steps=120").updates > 0


@pytest.mark.parametrize("algorithm", ["pg", "networked-pg"])
@pytest.mark.parametrize(("last_step", "warned"), [(3, []), (40, [True, False])])
def test_a_run_in_which_no_episode_ends_says_so(algorithm, last_step, warned, said):
    env = partial(Visits, dict.fromkeys("ab", (0, last_step, "truncated")))
    assert (train(algorithm, env, "run.env_steps=16").updates == 0) == bool(warned)
    assert said("The policy a was not trained: no episode ended") == warned


@pytest.mark.parametrize(("algorithm", "waiting"), [("dqn", "warmup_steps"), ("impala", "batch_size")])
def test_only_the_policy_that_was_still_waiting_is_called_untrained(algorithm, waiting, said):
    own = {"a": {"type": algorithm, "learn": {waiting: 100}}}
    assert train("a2c", Visits, "run.env_steps=16", agents={"policies": own}).updates > 0
    assert said("The policy a was not trained") == [True]


def test_a_run_starts_from_the_policies_of_another():
    source = train("a2c", Visits).run_dir
    again = train("a2c", Visits, f"run.init_from={source}", "policy.learn.learning_rate=0", seed=1).run_dir
    torch.testing.assert_close(*(treadle.load(each).policy.get_weights() for each in (source, again)))
    with pytest.raises(ConfigError, match="has the policies a, b"):
        train("a2c", Visits, f"run.init_from={source}", "agents.mapping=shared")


@pytest.mark.parametrize(
    ("algorithm", "env", "settings", "words"),
    [
        ("mappo", "CartPole-v1", ["env.type=gymnasium", "agents=null"], "mappo needs several agents"),
        ("ppo", "CartPole-v1", ["env.type=gymnasium"], "agents is for an environment with several"),
        ("ppo", "CartPole-v1", [], "give a module"),
        ("ppo", "tests.multi_agent.games", [], r"has no parallel_env\(\) or env\(\)"),
        ("ppo", Visits, ["env.kwargs.speed=1"], "cannot build.*speed"),
        ("ppo", Visits, ["env.frame_stack=2"], "frame_stack does not work"),
        ("ppo", Visits, ["policy.collect.episodes=2"], "policy.collect.episodes|collect.steps_per_env"),
        ("dqn", Visits, ["her.copies=2"], "her does not work"),
        ("ppo", Visits, ["reward_model.type=gail"], "recorded data"),
        ("ppo", Visits, ["replay.size=9"], "ppo trains on fresh data"),
        ("ppo", partial(Visits, dict.fromkeys([1, "1"], STAY)), [], "names that differ"),
        ("ppo", partial(Visits, dict.fromkeys(["a.b", "a_b"], STAY)), [], "would both be named a_b"),
        ("ppo", Visits, ["agents.mapping={one: a}"], "gives b no policy"),
        ("ppo", Visits, ["agents.mapping={one: '*', two: b}"], "two: 'b' matches no agent"),
        ("ppo", Visits, ["agents.mapping={items: '*'}"], "cannot name a policy 'items'"),
        ("ppo", Unlike, ["agents.mapping={all: '*'}"], "cannot share a policy"),
        ("ppo", Visits, ["agents.policies.c.type=dqn"], "no policy is named 'c'"),
        ("ppo", Visits, ["agents.policies.a.learn.epoch=1"], "In agents.policies.a: .*epochs"),
        ("ppo", Visits, ["agents.policies.a.collect.steps_per_env=1"], "all policies collect together"),
        ("ppo", Visits, ["agents.policies.a.type=bc"], "a.type learns from one agent's recorded data"),
        ("ca2c", Turns, [], "take turns"),
        ("mappo", Visits, ["policy.bonus_head.env_weight=1"], "bonus_head"),
        ("mappo", Unlike, ["policy.normalize.observations=true"], "normalize.observations.*mover.0"),
        ("moa-ppo", Turns, [], "take turns"),
        ("moa-ppo", partial(Visits, boxes=True), [], "needs Discrete actions"),
        ("moa-ppo", Visits, ["policy.collect.steps_per_env=1"], "2 or more"),
        ("networked-pg", Visits, ["agents.mapping=shared"], "two or more policies"),
        ("networked-pg", Unlike, [], "need the same observation space"),
        ("networked-pg", Visits, ["policy.normalize.rewards=true"], "normalize"),
        ("networked-pg", Visits, ["policy.learn.adam_epsilon=1"], "adam_epsilon"),
        ("networked-pg", Visits, ["policy.graph=[[1, 0, 0]]"], "list of edges"),
    ],
)
def test_what_cannot_work_is_refused_by_name(algorithm, env, settings, words):
    def build():
        with Task().start(cfg := config(algorithm, env, *settings)):
            use_recipe(cfg)

    with pytest.raises(ConfigError, match=words):
        build()


@pytest.mark.parametrize("algorithm", ["bc", "maml", "mb-mpo"])
def test_an_offline_algorithm_or_a_meta_learner_is_refused(algorithm):
    with pytest.raises(ConfigError, match=f"{algorithm} (learns from one agent's recorded data|adapts one agent)"):
        treadle.load_config(algorithm, "env.type=pettingzoo", "env.id=treadle.games.arms")


@pytest.mark.parametrize("make", [arms.parallel_env, partial(commons.parallel_env, steps=9)])
def test_the_games_keep_to_pettingzoos_interface(make):
    parallel_api_test(make())
    parallel_seed_test(make)


def test_apples_in_the_commons_grow_only_beside_others():
    env = commons.parallel_env(agents=2, size=4, view=1, regrowth=1)
    env.reset(seed=0)
    env.places[:], env.apples[:] = [[0, 0], [0, 3]], False
    env.apples[0, 1] = env.apples[3, 0] = True
    obs, rewards, *_, infos = env.step({"agent_0": 2, "agent_1": 1})  # onto an apple, and into the wall
    assert (rewards, np.argwhere(env.apples).tolist()) == (
        {"agent_0": 1, "agent_1": 0},
        [[2, 0], [2, 1], [3, 0], [3, 1]],
    )
    assert obs["agent_1"].reshape(3, 3, 3)[2].tolist() == [[1, 1, 1], [0, 0, 1], [0, 0, 1]]
    assert infos["agent_0"] == {"visible_agents": []}
    assert env.step({"agent_0": 0, "agent_1": 4})[-1]["agent_0"] == {"visible_agents": ["agent_1"]}
