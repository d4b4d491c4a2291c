"""Evaluation measures the task, whatever training's environment has been given to make learning easier."""

import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers import ClipReward, NormalizeObservation, NormalizeReward, TransformReward

import treadle
from engine import ConfigError, TreadleError, checkpoint, load_dataset, make_envs, task
from engine.config.changes import changes_returns
from engine.envs.layers import layers_of
from engine.envs.tensor.classic import CartPole
from middleware import StepCollector, interaction_evaluator
from tests.engine.envs.test_env_options import IN_PROCESS, rows_of
from tests.helpers import Counter, Spy, config, listed, run
from tests.learning.checks import logged
from tests.middleware.collect.test_resumed_episodes import assert_goes_on_exactly, collected
from tests.resume.stopping import resume
from treadle.cli.collecting import collect
from treadle.inference.saved import evaluate_run, playing

QUICK = ["run.env_steps=20", "run.compile=false", "env.num_envs=2", "eval.episodes=2", "policy.collect.steps_per_env=5"]
CLIP = {"type": "ClipReward", "kwargs": {"max_reward": 0.5}}


def train(*assignments, **overrides):
    result = treadle.train("a2c", *QUICK, *assignments, progress=False, **overrides)
    return result, Path(result.run_dir)


def evaluated(make, *assignments, **overrides):
    """The return and the length that evaluation finds for action 0."""
    cfg = config("dqn", "eval.episodes=1", "eval.every=null", *assignments, **overrides)
    with task.start():
        metrics = run(interaction_evaluator(cfg, Spy(), make_envs(cfg, True, make))).metrics
    return metrics["final/return"][0], metrics["final/length"][0]


def test_evaluation_has_its_own_arguments_one_by_one():
    env = {"id": Counter, "kwargs": {"length": 2, "end": "truncated"}}
    result, folder = train("eval.env.kwargs.length=4", env=env)
    assert (logged(result, "collect/return")[-1], result.eval_return, result.eval_success) == (3, 10, 0)
    assert evaluate_run(folder, None, None)["eval_return"] == 10


def test_evaluations_own_wrappers_take_the_place_of_trainings_and_are_obeyed():
    limit = {"wrappers": [{"type": "TimeLimit", "kwargs": {"max_episode_steps": 1}}]}
    make = partial(Counter, 4)
    assert evaluated(make, env=limit) == (1, 1)
    assert evaluated(make, "eval.env.wrappers=[]", env=limit) == (10, 4)
    assert evaluated(make, env=limit, eval={"env": {"wrappers": [CLIP]}}) == (2, 4)


def test_an_evaluator_process_gets_its_wrappers_from_python(workers):
    class Doubled(gym.RewardWrapper):
        def reward(self, reward):
            return 2 * reward

    own = {"env": {"kwargs": {"length": 3}, "wrappers": [Doubled]}, "deterministic": False}
    assert train("run.evaluators=1", env=Counter, eval=own)[0].eval_return == 12


def test_tensor_environments_and_games_have_their_own_arguments_too():
    result, folder = train("env.type=tensor", "eval.env.kwargs.max_episode_steps=3", "eval.deterministic=false")
    assert result.eval_return == evaluate_run(folder, None, None)["eval_return"] == 3
    game = ["env.type=pettingzoo", "env.id=mpe2.simple_v3", "env.kwargs.max_cycles=4", "eval.env.kwargs.max_cycles=2"]
    result, folder = train(*game, "eval.deterministic=false")
    assert (logged(result, "collect/length")[-1], logged(result, "final/length")[-1]) == (4, 2)
    assert evaluate_run(folder, None, None)["eval_return"] == result.eval_return


@pytest.mark.parametrize(
    ("assignments", "message"),
    [
        (
            ["env.type=tensor", "eval.env.wrappers=[ClipAction]"],
            "eval.env: wrappers does not work with env.type=tensor",
        ),
        (["env.type=envpool", "eval.env.kwargs.seed=1"], "eval.env: kwargs.seed is set for EnvPool"),
        (["eval.env.kwargs.nothing=1"], "(?s)nothing.*eval.env.kwargs"),
        (["eval.env.wrappers=[Nothing]"], "eval.env.wrappers.0: gymnasium.wrappers has no 'Nothing'"),
        (["eval.env.wrappers=[TimeAwareObservation]"], "With eval.env, observation_space is"),
        (["env.type=pettingzoo", "env.id=treadle.games.arms", "eval.env.kwargs.agents=3"], "agent_0's action_space"),
    ],
)
def test_what_evaluation_cannot_have_is_refused_by_name(assignments, message):
    with pytest.raises(ConfigError, match=message):
        train(*assignments)


def test_another_evaluation_makes_the_best_checkpoint_stale_and_a_new_default_does_not():
    now = config("a2c")
    before = {**now, "eval": {"max_episode_steps": now.eval.max_episode_steps}}
    assert not changes_returns(before, now)
    for change in ("eval.deterministic=false", "eval.env.kwargs.a=1", "eval.env.wrappers=[]"):
        assert changes_returns(before, config("a2c", change))


class PaysTheAction(Counter):
    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, length=40, render_mode=None):
        super().__init__(length)

    def step(self, action):
        super().step(action)
        return np.zeros(1, np.float32), float(action), self.count[0] == self.length, False, {}

    def render(self):
        return np.zeros((4, 4, 3), np.uint8)


def test_sampled_actions_are_repeatable_and_leave_training_as_it_was():
    (greedy, _), (sampled, folder) = (
        train("eval.every=10", f"eval.deterministic={each}", env=PaysTheAction) for each in (True, False)
    )
    assert greedy.weights_sha256 == sampled.weights_sha256
    assert greedy.eval_return in (0, 40)  # it always sees the same, and is as yet near to even
    again = [evaluate_run(folder, None, None)["eval_return"] for _ in range(2)]
    assert again[0] == again[1]
    assert all(5 < value < 35 for value in (sampled.eval_return, again[0]))


def test_collect_and_record_play_as_evaluation_does():
    pytest.importorskip("minari")
    pytest.importorskip("imageio")
    from treadle.cli.video import record

    _, folder = train("eval.deterministic=false", "eval.env.kwargs.length=50", env=PaysTheAction)
    data = load_dataset(collect([folder], 1, out=Path("data"))["path"])
    assert (len(data), set(data.rows.action.tolist())) == (50, {0, 1})
    assert 5 < record(folder, None, 1, 100, None, False, False, None)["mean_return"] < 45


@pytest.mark.parametrize("kind", [{}, {"type": "tensor"}])
def test_the_evaluation_environment_is_stepped_before_training_is(kind):
    steps = []

    class Breaks(CartPole if kind else Counter):
        def __init__(self, broken=False):
            super().__init__()
            self.broken = broken

        def step(self, *arguments):
            steps.append(self.broken)
            return super().step(*arguments)[: 2 if self.broken else None]

    with pytest.raises(ConfigError, match="step should return"):
        train("eval.env.kwargs.broken=true", env={"id": Breaks, **kind})
    assert steps == [True]


def test_trying_the_environment_changes_no_seed_and_no_global_generator():
    noisy = lambda: TransformReward(gym.make("CartPole-v1"), lambda reward: np.random.random())  # noqa: E731
    cfg = config("dqn", "eval.episodes=2")
    with task.start(cfg):
        envs = make_envs(cfg, True, noisy)
        before = envs.state_dict(), np.random.get_state()[1:3]
        interaction_evaluator(cfg, Spy(), envs).on_start(task.ctx)
        np.testing.assert_equal((envs.state_dict(), np.random.get_state()[1:3]), before)


class TwoRewards(Counter):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, np.float32([reward, 10]), *rest


class Summed(gym.RewardWrapper):
    def reward(self, reward):
        return reward.sum()


@pytest.mark.parametrize(("wrappers", "trained_on"), [([Summed, CLIP], [0.5, 0.5]), ([Summed], [11, 12])])
def test_a_wrapper_that_makes_one_reward_of_several_is_part_of_the_task(wrappers, trained_on):
    assert evaluated(TwoRewards, env={"wrappers": wrappers}) == (23, 2)
    rows, ctx, _ = rows_of("serial", TwoRewards, 2, env={"wrappers": wrappers})
    assert (listed(rows, "reward"), ctx.metrics["collect/return"]) == (trained_on, [23])


@pytest.mark.parametrize("kind", IN_PROCESS)
@pytest.mark.parametrize("listed_in_config", [True, False])
def test_training_reports_the_return_from_before_clipping(kind, listed_in_config):
    make = Counter if listed_in_config else lambda: ClipReward(Counter(), max_reward=0.5)
    rows, ctx, _ = rows_of(kind, make, 5, count=2, env={"wrappers": [CLIP] * listed_in_config})
    assert (set(listed(rows, "reward")), ctx.metrics["collect/return"]) == ({0.5}, [3] * 4)


@pytest.mark.parametrize("in_vector", [False, True])
def test_shaping_inside_the_users_function_is_left_out_but_the_tasks_own_scale_is_not(in_vector):
    def make():
        task_itself = TransformReward(Counter(3), lambda reward: 10 * reward)
        return TransformReward(NormalizeReward(task_itself), lambda reward: np.clip(reward, -1, 1))

    assert evaluated(SyncVectorEnv([make]) if in_vector else make) == (60, 3)


def test_what_is_out_of_reach_in_an_async_vector_environment_is_said(said):
    evaluated(AsyncVectorEnv([lambda: NormalizeReward(gym.make("CartPole-v1"))]))
    assert said("under a fresh NormalizeReward") == [True]


class Game(Counter):
    """Three lives of two steps each, for a score of 21."""

    ale = None

    def __init__(self):
        super().__init__(6)


class Preprocessing(gym.Wrapper):
    def __init__(self, env, terminal_on_life_loss=True):
        super().__init__(env)
        self.terminal_on_life_loss = terminal_on_life_loss

    def step(self, action):
        observation, reward, terminated, *rest = self.env.step(action)
        return observation, reward, terminated or (self.terminal_on_life_loss and observation[0] == 2), *rest


class EpisodicLifeEnv(gym.Wrapper):
    def step(self, action):
        observation, reward, _, *rest = self.env.step(action)
        return observation, reward, observation[0] % 2 == 0, *rest


@pytest.mark.parametrize("per_life", [Preprocessing, EpisodicLifeEnv])
def test_atari_is_played_in_whole_games_for_its_score(per_life):
    make = lambda: TransformReward(per_life(Game()), np.sign)  # noqa: E731
    assert (
        evaluated(make) == evaluated(SyncVectorEnv([make])) == evaluated(Game, env={"wrappers": [per_life]}) == (21, 6)
    )
    assert evaluated(Game, eval={"env": {"wrappers": [per_life]}}) == (3, 2)
    rows = rows_of("serial", make, 2)[0]
    assert listed(rows, "reward", "terminated") == [[1, 1], [False, True]]


def test_ales_vector_environment_is_built_for_scores(monkeypatch, said):
    ale = SimpleNamespace(ALEVectorInterface=dict)
    monkeypatch.setitem(sys.modules, "ale_py", ale)

    def make(num_envs, reward_clipping=True):
        vector = SyncVectorEnv([Counter] * num_envs)
        vector.ale = ale.ALEVectorInterface(episodic_life=True, reward_clipping=reward_clipping, maxpool=True)
        return vector

    def options(evaluation, *assignments):
        return list(make_envs(config("dqn", *assignments), evaluation, make).example.ale.values())

    assert options(True) == [False, False, True]
    assert options(False) == [True, True, True]
    assert options(True, "eval.env.kwargs.reward_clipping=true") == [False, True, True]
    make_envs(config(), True, make(1))
    assert said("is built already") == [True]


def test_real_ale_gives_the_same_score_with_and_without_the_training_options():
    pytest.importorskip("ale_py")

    def score(**options):
        return evaluated(lambda num_envs: gym.make_vec("ALE/SpaceInvaders-v5", num_envs, **options))

    assert score(episodic_life=True) == score(reward_clipping=False)


def test_envpools_training_options_are_off_in_evaluation_unless_it_asks_for_them():
    pytest.importorskip("envpool")
    usual = "env.kwargs={episodic_life: true, reward_clip: true, num_threads: 1}"
    cfg = config("dqn", "env.type=envpool", "env.id=Pong-v5", usual, "eval.episodes=1")
    for own in ({}, {"reward_clip": True}):
        cfg.eval.env.kwargs = own
        with task.start():
            options = make_envs(cfg, evaluation=True).example.unwrapped._pool.config
        assert (options["episodic_life"], options["reward_clip"]) == (False, bool(own))


@pytest.mark.learning
def test_envpool_gives_the_games_score_to_evaluation_and_to_the_log():
    pytest.importorskip("envpool")
    pool = ["env.type=envpool", "env.id=SpaceInvaders-v5", "env.kwargs={img_height: 8, img_width: 8, num_threads: 1}"]
    usual = ["env.kwargs.episodic_life=true", "env.kwargs.reward_clip=true"]

    class Firing(Spy):
        def compute_actions(self, obs, **options):
            return np.ones(len(obs), np.int64), None, {}

    def played(*options):
        cfg = config("dqn", *pool, *options, "eval.episodes=1", "eval.every=null", "policy.collect.steps_per_env=300")
        with task.start():
            evaluator = interaction_evaluator(cfg, Firing(), make_envs(cfg, evaluation=True))
            ctx = run(StepCollector(cfg, Firing(), make_envs(cfg)), evaluator)
        return ctx.metrics["final/return"], ctx.metrics["collect/return"], ctx.trajectories.reward.max()

    (score, of_lives, largest), (clipped_score, clipped_lives, clipped) = played(usual[0]), played(*usual)
    assert (clipped_score, clipped_lives, clipped) == (score, of_lives, 1)
    assert largest > 1
    assert score[0] > 2 * of_lives[0]


def test_an_atari_game_is_not_cut_off_unless_that_is_asked_for():
    assert config("dqn", "env.id=ALE/Pong-v5").eval.max_episode_steps == 108_000
    assert config("dqn", "env.id=ALE/Pong-v5", "eval.max_episode_steps=10000").eval.max_episode_steps == 10_000
    assert config().eval.max_episode_steps == 10_000


def moments_of(env):
    held = next(layer.obs_rms for layer in layers_of(env) if hasattr(layer, "obs_rms"))
    return held.mean.tolist(), held.var.tolist()


@pytest.mark.parametrize("kind", ["serial", "vector"])
def test_evaluation_normalises_by_all_that_training_has_seen(kind):
    def build(*lengths):
        left = iter(lengths)
        return (
            SyncVectorEnv([partial(Counter, each) for each in lengths])
            if kind == "vector"
            else lambda: Counter(next(left))
        )

    settings = ["env.num_envs=2", "policy.collect.steps_per_env=2", "env.mask_from_info=false", "eval.every=null"]
    cfg = config("dqn", "env.wrappers=[NormalizeObservation]", "eval.episodes=1", *settings)
    with task.start():
        envs, others = make_envs(cfg, env=build(1, 9)), make_envs(cfg, True, build(50))
        run(StepCollector(cfg, Spy(), envs), interaction_evaluator(cfg, Spy(), others))
    seen = [0, 1, 0, 0, 1, 2] if kind == "vector" else [0, 1, 0, 1, 0, 0, 1, 2]
    np.testing.assert_allclose(moments_of(others.example), [[np.mean(seen)], [np.var(seen)]], rtol=1e-3)


def test_saved_runs_and_loaded_agents_get_the_statistics(said):
    result, folder = train("env.wrappers=[NormalizeObservation]", "eval.episodes=1", "eval.every=null")
    assert said("call agent.restore_statistics(env)") == [True]
    (saved,) = checkpoint.load(checkpoint.latest(folder))["parts"]["envs"]["statistics"]
    assert saved["count"] > 20
    wanted = saved["mean"].tolist(), saved["var"].tolist()
    assert evaluate_run(folder, None, None)["eval_return"] == result.eval_return
    for best in (False, True):
        with playing(folder, best, False, {}) as opened:
            assert moments_of(opened.envs.example) == wanted
        agent = treadle.load(folder, best=best)
        env = agent.restore_statistics(NormalizeObservation(gym.make("CartPole-v1")))
        env.reset(seed=0)
        assert moments_of(env) == wanted
    with pytest.raises(TreadleError, match="the same wrappers"):
        agent.restore_statistics(gym.make("CartPole-v1"))


def test_statistics_and_own_returns_cross_from_subprocesses():
    settings = ["env.subprocess=true", "env.mask_from_info=false", "policy.collect.steps_per_env=3"]
    cfg = config("dqn", *settings, "env.kwargs.max_episode_steps=3", env={"wrappers": ["NormalizeObservation", CLIP]})
    with task.start():
        envs = make_envs(cfg)
        assert run(StepCollector(cfg, Spy(), envs)).metrics["collect/return"] == [3]
        (moments,) = envs.statistics()
        assert moments["count"] == pytest.approx(5, abs=0.01)  # three steps between two resets
        envs.use_statistics([{**moments, "mean": np.full(4, 100.0), "var": np.ones(4)}])
        np.testing.assert_allclose(envs.reset(), -100, atol=0.1)


def test_statistics_that_cannot_be_shared_are_said_at_the_start(said):
    class Centred(gym.ObservationWrapper):
        total, seen = 0.0, 0

        def observation(self, observation):
            self.total, self.seen = self.total + observation, self.seen + 1
            return observation - self.total / self.seen

    class Counting(gym.ObservationWrapper):
        seen = 0

        def observation(self, observation):
            self.seen += 1
            return observation

    evaluated(Counter, env={"wrappers": [Counting]})
    assert said("") == []
    evaluated(Counter, env={"wrappers": [Centred]})
    assert said("Centred seems to keep running statistics (total, seen)") == [True]


def test_statistics_resume_exactly():
    wrappers = "env.wrappers=[NormalizeObservation, NormalizeReward]"
    assert_goes_on_exactly(wrappers, "env.kwargs.max_episode_steps=4", stops=[1, 4])
    whole, (_, folder) = train(wrappers, "run.env_steps=40")[0], train(wrappers)
    assert resume(folder, "run.env_steps=40").weights_sha256 == whole.weights_sha256


def test_statistics_outlast_episodes_that_cannot_be_resumed():
    make = lambda num_envs: SyncVectorEnv([Counter] * num_envs)  # noqa: E731
    cfg = config("dqn", "env.wrappers=[NormalizeObservation]", "policy.collect.steps_per_env=9")
    saved = collected(StepCollector, cfg, make, 1)[1][-1]
    loaded = collected(StepCollector, cfg, make, 0, saved)[1][0]
    np.testing.assert_equal(loaded[0]["statistics"], saved[0]["statistics"])
    assert saved[0]["statistics"][0]["count"] > 9
