"""Wrappers, frame stacking, masks in info, logged info keys and the check for NaN, under every way of stepping."""

import json
import random
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import treadle
from engine import ConfigError, TreadleError, make_envs, task
from engine.config.documents import to_yaml
from engine.data.batch import to_arrays
from engine.data.layouts import stream_rows
from engine.envs.frames import frame_space, stacked_space
from engine.errors import NonFiniteError
from middleware import HerRewardModel, StepCollector, interaction_evaluator
from tests.helpers import Counter, Spy, config, listed, run
from tests.middleware.collect.test_resumed_episodes import assert_goes_on_exactly
from treadle.inference.agent import Agent
from treadle.inference.saved import evaluate_run

IN_PROCESS = ["serial", *AutoresetMode]


def rows_of(kind, make, steps, *assignments, count=1, **overrides):
    """The valid rows of environments stepped in the given way, the context, and the observation space."""
    settings = [f"policy.collect.steps_per_env={steps}", f"env.subprocess={kind == 'subprocess'}", *assignments]
    cfg = config("dqn", f"env.num_envs={count}", *settings, **overrides)
    with task.start():
        is_vector = isinstance(kind, AutoresetMode)
        envs = make_envs(cfg, env=SyncVectorEnv([make] * count, autoreset_mode=kind) if is_vector else make)
        ctx = run(StepCollector(cfg, Spy(), envs))
    return stream_rows(to_arrays(ctx.trajectories), time_axis=0)[0], ctx, envs.observation_space


def talkative():
    class Talkative(gym.Env):  # local, so that a worker need not import this module and torch
        """Counts from 1 to 4, and forbids the action of that index. It reuses its arrays and its info."""

        observation_space, action_space = spaces.Box(0, 9, (1,)), spaces.Discrete(5)

        def __init__(self):
            self.count, self.info = np.zeros(1, np.float32), {"action_mask": np.ones(5, np.int8)}

        def reset(self, *, seed=None, options=None):
            self.share = self.share if seed is None else [0, 0.5][seed % 2]  # whole in one, and not in its neighbour
            self.count[:] = 0
            self.info.pop("totals", None)
            return self.step(0)[::4]

        def step(self, action):
            self.count += 1
            count = int(self.count[0])
            self.info["action_mask"][:] = np.arange(5) != count
            self.info.update(height=count, share=self.share, **{"totals": {"coins": 7}} if count == 4 else {})
            return self.count, 0.0, count == 4, False, self.info

    return Talkative()


@pytest.mark.parametrize("kind", [*IN_PROCESS, "subprocess"])
def test_frames_masks_and_info_are_right_across_episodes(kind, said):
    steps, make = 7 if kind is AutoresetMode.NEXT_STEP else 6, type(talkative())
    keys = "env.info_keys=[height, totals.coins, share]"
    rows, ctx, space = rows_of(kind, make, steps, "env.frame_stack=3", keys, count=2)
    assert space == spaces.Dict(observation=spaces.Box(0, 9, (3, 1)), action_mask=spaces.MultiBinary(5))
    assert listed(rows.obs, "observation") == [[1, 1, 1], [1, 1, 2], [1, 2, 3]] * 4
    assert listed(rows.next_obs, "observation") == [[1, 1, 2], [1, 2, 3], [2, 3, 4]] * 4
    assert rows.obs.action_mask.tolist() == (1 - np.eye(5))[[1, 2, 3] * 4].tolist()
    assert rows.next_obs.action_mask.tolist() == (1 - np.eye(5))[[2, 3, 4] * 4].tolist()
    assert (ctx.metrics["info/height"], ctx.metrics["info/totals.coins"]) == ([2, 2, 3, 3, 4, 4] * 2, [7] * 4)
    if not isinstance(kind, AutoresetMode):  # Gymnasium's own merging of infos casts them
        assert np.mean(ctx.metrics["info/share"]) == 0.25
    assert said("") == []


def test_a_mask_joins_a_dict_and_taxi_gives_its_own():
    in_dict = lambda: gym.wrappers.TransformObservation(  # noqa: E731
        talkative(), lambda obs: {"count": obs}, spaces.Dict(count=spaces.Box(0, 9, (1,)))
    )
    rows, _, space = rows_of("serial", in_dict, 1)
    assert set(space) == set(rows.obs) == {"count", "action_mask"}
    rows, _, space = rows_of("serial", "Taxi", 30, "env.kwargs.max_episode_steps=4")
    taxi = gym.make("Taxi-v4").unwrapped
    for obs in (rows.obs, rows.next_obs):
        assert obs.action_mask.tolist() == [taxi.action_mask(state).tolist() for state in obs.observation]


def test_looking_for_a_mask_disturbs_no_seed():
    def first(*assignments):
        random.seed(0)
        np.random.seed(0)
        noise = lambda obs: obs + np.float32(random.random() + np.random.random())  # noqa: E731
        make = lambda: gym.wrappers.TransformObservation(gym.make("CartPole-v1"), noise, None)  # noqa: E731
        return rows_of("serial", make, 20, *assignments)[0].obs.tolist()

    assert first() == first("env.mask_from_info=false")
    masked, plain = (rows_of("serial", "Taxi", 9, f"env.mask_from_info={on}")[0] for on in (True, False))
    assert masked.obs.observation.tolist() == plain.obs.tolist()


def test_masks_and_frames_resume_exactly():
    assert_goes_on_exactly("env.id=Taxi", "env.kwargs.max_episode_steps=5", "env.frame_stack=2")


class Informing(Counter):
    def __init__(self, at_reset, *at_steps):
        super().__init__(len(at_steps))
        self.infos = [at_reset, *at_steps]

    def reset(self, **options):
        return super().reset(**options)[0], self.infos[0]

    def step(self, action):
        return *super().step(action)[:4], self.infos[int(self.count[0])]


def test_a_mask_may_be_a_list_and_may_be_left_out_at_the_end_alone(said):
    mask = {"action_mask": [True, False]}
    rows = rows_of("serial", partial(Informing, mask, mask, {}), 2)[0]
    assert rows.next_obs.action_mask.tolist() == [[1, 0], [1, 1]]
    for infos, message in [((mask, {}, {}), "only at times"), (({"action_mask": [0, 2]}, {}), "a 0 or a 1 for each")]:
        with pytest.raises(ConfigError, match=message):
            rows_of("serial", partial(Informing, *infos), 2)
    rows_of("serial", partial(Informing, {}, mask), 3)
    assert said("is not used") == [True]


def test_an_info_key_that_is_absent_or_no_number_is_said_once(said):
    make = partial(Informing, {}, {"height": np.float32([2]), "name": "x"}, {"height": True, "name": None})
    ctx = rows_of("serial", make, 4, "env.info_keys=[height, hieght, name]")[1]
    assert {name: values for name, values in ctx.metrics.items() if "info" in name} == {"info/height": [2, 1, 2, 1]}
    assert said("'name' holds something other") == [True, False]
    assert said("'hieght' has not been in any step's info. Did you mean 'height'") == [False, True]


def test_a_long_run_is_told_early_of_an_absent_info_key(said):
    cfg = config("dqn", "env.info_keys=nothing", "policy.collect.steps_per_env=1000")
    run(StepCollector(cfg, Spy(), make_envs(cfg, env=Counter)))
    assert said("'nothing' has not been") == [True]


def test_a_collector_process_gets_wrappers_from_python_and_reports_its_info():
    class Tagged(gym.Wrapper):
        def step(self, action):
            return *self.env.step(action)[:4], {"tag": 3}

    quick = ["run.env_steps=40", "run.compile=false", "run.collectors=1", "eval.episodes=1"]
    result = treadle.train("a2c", *quick, env={"wrappers": [Tagged], "info_keys": ["tag"]}, progress=False)
    assert json.loads(Path(result.run_dir, "metrics.jsonl").read_text().splitlines()[0])["info/tag"] == 3


def test_every_space_stacks_but_for_masks_and_goals():
    parts = [spaces.Discrete(3, start=-1), spaces.MultiBinary(2), spaces.MultiDiscrete([2, 3]), spaces.Box(0, 1, ())]
    image, mask = spaces.Box(0, 255, (4, 5, 3), np.uint8), spaces.MultiBinary(2)
    space = spaces.Dict(image=image, rest=spaces.Tuple(parts), action_mask=mask)
    stacked = stacked_space(space, 6)
    assert (stacked["image"], stacked["action_mask"]) == (spaces.Box(0, 255, (6, 4, 5, 3), np.uint8), mask)
    assert [part.shape for part in stacked["rest"]] == [(6,), (6, 2), (6, 2), (6,)]
    assert frame_space(stacked) == space
    with pytest.raises(ConfigError, match="nothing to stack"):
        stacked_space(spaces.Dict(action_mask=mask), 2)


def test_her_relabels_stacked_observations():
    cfg = config("dqn-her-bitflip", "env.frame_stack=2", "env.kwargs.bits=6")
    envs = make_envs(cfg)
    rows = stream_rows(to_arrays(run(StepCollector(cfg, Spy(), envs)).trajectories), 0)[0]
    assert (rows.obs.observation.shape[1:], rows.obs.desired_goal.shape[1:]) == ((2, 6), (6,))
    HerRewardModel(cfg, envs).relabel(rows, rows.next_obs.achieved_goal.copy())
    assert set(rows.reward.tolist()) == {0}


class Watching(Spy):
    def __init__(self, envs):
        self.observation_space, self.action_space, self.seen = envs.observation_space, envs.action_space, []

    def compute_actions(self, obs, **options):
        self.seen.append({name: part.tolist() for name, part in obs.items()})
        return np.zeros(1, int), None, {}


def test_the_agent_shows_its_policy_what_evaluation_does():
    cfg = config("dqn", "env.frame_stack=3", "eval.episodes=2", "eval.num_envs=1", "eval.every=null")
    envs = make_envs(cfg, evaluation=True, env=talkative)
    evaluated, agent, env = Watching(envs), Agent(Watching(envs), frame_stack=3), talkative()
    run(interaction_evaluator(cfg, evaluated, envs))
    for _ in range(2):
        obs, info = env.reset(seed=0)
        agent.reset()
        for _ in range(3):
            obs, *_, info = env.step(agent.act(obs, action_mask=info["action_mask"]))
    assert agent.policy.seen == evaluated.seen
    assert agent.act(agent.observation_space.sample()) == 0
    with pytest.raises(TreadleError, match=r"action_mask=info\["):
        agent.act(obs)
    with pytest.raises(TreadleError, match="trained without"):
        Agent(Watching(make_envs(cfg))).act(np.zeros((3, 4)), action_mask=[1, 1])


def test_a_loaded_agent_takes_single_frames_and_imports_nothing_that_the_config_names():
    quick = ["run.env_steps=20", "run.compile=false", "eval.episodes=1", "env.kwargs.max_episode_steps=5"]
    folder = Path(treadle.train("a2c", "env.id=Taxi", "env.frame_stack=2", *quick, progress=False).run_dir)
    assert evaluate_run(folder, None, None)["env_steps"] >= 20
    saved = folder / "config.yaml"
    saved.write_text(saved.read_text().replace("wrappers: []", "wrappers: [nowhere:Wrapper]"))
    agent, (obs, info) = treadle.load(folder), gym.make("Taxi-v4").reset(seed=0)
    assert agent.observation_space["observation"] == spaces.Discrete(500)
    assert agent.act(obs, action_mask=info["action_mask"]) in agent.action_space


def test_wrappers_apply_in_order_by_name_module_or_callable(tmp_path):
    (tmp_path / "own_wrappers.py").write_text(
        "import gymnasium as gym\n"
        "def scaled(env, items): return gym.wrappers.TransformReward(env, lambda reward: reward * items)\n"
    )
    wrappers = [
        {"type": "own_wrappers:scaled", "kwargs": {"items": 10}},
        {"type": "ClipReward", "kwargs": {"max_reward": 15}},
        lambda env: gym.wrappers.TransformReward(env, lambda reward: reward + 1),
        "FlattenObservation",
    ]
    rows = rows_of("serial", partial(Counter, in_dict=True), 2, env={"wrappers": wrappers})[0]
    assert listed(rows, "reward", "obs") == [[11, 16], [0, 1]]
    (tmp_path / "saved.yaml").write_text(to_yaml(config(env={"wrappers": wrappers[:3]})))
    envs = make_envs(treadle.load_config("saved.yaml"), evaluation=True)
    envs.reset()
    assert set(envs.step(np.zeros(envs.num_envs, int)).reward) == {11}


def test_a_vector_environment_gets_the_vector_wrapper_of_that_name():
    clip = "env.wrappers=[{type: ClipReward, kwargs: {max_reward: 1.5}}]"
    assert listed(rows_of(AutoresetMode.NEXT_STEP, Counter, 2, clip)[0], "reward") == [1, 1.5]


@pytest.mark.parametrize(
    ("wrappers", "message"),
    [
        ("Timelimit", "env.wrappers.0: gymnasium.wrappers has no 'Timelimit'. Did you mean 'TimeLimit'"),
        ("[FlattenObservation, TimeLimit]", "env.wrappers.1: TimeLimit cannot wrap.*max_episode_steps"),
        ("[nowhere:Wrapper]", "env.wrappers.0: cannot import 'nowhere'"),
        ("[builtins:str]", "Have it return the wrapped environment"),
        ("[{TimeLimit: {max_episode_steps: 5}}]", r"env.wrappers.0: should be a wrapper's name, or \{type"),
        ("[{type: 3}]", "env.wrappers.0.type: should be the name"),
    ],
)
def test_a_faulty_wrapper_is_named(wrappers, message):
    with pytest.raises(ConfigError, match=message):
        make_envs(config("dqn", f"env.wrappers={wrappers}"))


class Spoilt(Counter):
    """Gives `value` as its reward or in its observation, when its count is `at` in its second episode."""

    def __init__(self, part, at, value):
        super().__init__(3)
        self.fault, self.episode = (part, at, value), 0
        self.observation_space = spaces.Dict(count=spaces.Discrete(4), arm=spaces.Dict(pose=spaces.Box(0, 1, (2, 2))))

    def reset(self, *, seed=None, options=None):
        self.episode = self.episode + 1 if seed is None else 1
        super().reset(seed=seed)
        return self.spoil(0.0)[0], {}

    def step(self, action):
        _, reward, *rest = super().step(action)
        return *self.spoil(reward), *rest

    def spoil(self, reward):
        (part, at, value), pose = self.fault, np.zeros((2, 2), np.float32)
        if (self.episode, self.count[0]) == (2, at):
            pose[1, 0], reward = (0, value) if part == "reward" else (value, reward)
        return {"count": int(self.count[0]), "arm": {"pose": pose}}, reward


@pytest.mark.parametrize("kind", IN_PROCESS)
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (("obs", 0, np.nan), r"nan in observation\['arm'\]\['pose'\]\[1, 0\] on reset"),
        (("obs", 2, -np.inf), r"-inf in observation\['arm'\]\['pose'\]\[1, 0\] at step 2 of"),
        (("obs", 3, np.nan), "nan in observation.* at step 3 of"),
        (("reward", 1, np.nan), "a reward of nan at step 1 of"),
        (("reward", 3, 1e39), r"a reward of 1e\+39 at step 3 of"),
    ],
)
def test_a_nan_or_infinity_is_named(kind, fault, message):
    faults = iter([("obs", -1, 0), fault])
    with pytest.raises(NonFiniteError, match=rf"Training environment 1 \(\w+\) gave {message}"):
        rows_of(kind, lambda: Spoilt(*next(faults)), 9, count=2)


def test_a_nan_is_named_in_evaluation_and_at_the_first_reset():
    cfg = config("dqn", "eval.num_envs=1")
    with pytest.raises(NonFiniteError, match=r"Evaluation environment 0 \(Spoilt\) gave a reward of inf"):
        run(interaction_evaluator(cfg, Spy(), make_envs(cfg, True, partial(Spoilt, "reward", 1, np.inf))))
    blind = {"type": "TransformObservation", "kwargs": {"func": lambda obs: obs * np.nan, "observation_space": None}}
    with pytest.raises(NonFiniteError, match=r"nan in observation\[0\] on reset"):
        make_envs(config(env={"wrappers": [blind]})).reset()


def test_a_nan_that_came_from_the_action_is_put_down_to_the_policy():
    envs = make_envs(config("ppo", "env.id=Pendulum-v1"))
    envs.reset()
    envs.step(np.float32([[0]]))
    with pytest.raises(NonFiniteError, match="at step 2 .* action was not finite"):
        envs.step(np.float32([[np.nan]]))
