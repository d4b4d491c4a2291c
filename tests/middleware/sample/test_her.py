import numpy as np
import pytest

from engine import ConfigError, ReplayBuffer, make_envs
from engine.data.batch import to_arrays
from middleware import HerRewardModel, her_data_enhancer, nstep_reward_enhancer
from tests.helpers import Counter, config, listed, run
from tests.middleware.sample.goal_line import EndingLine, Line, walk

FINAL = ("her.strategy=final", "her.copies=1", "her.episode_size=1")
MISSED = walk([0, 1, 2, 3], goal=9, end="truncated")


def draw(pushes, *assignments, env=EndingLine, size=100, repeats=1):
    cfg, buffer_, batches = config("dqn", *assignments), ReplayBuffer(size), []
    for rows in pushes:
        buffer_.push(rows)
    enhancer = her_data_enhancer(cfg, buffer_, HerRewardModel(cfg, make_envs(cfg, env=env)))
    run(enhancer, nstep_reward_enhancer(cfg), lambda ctx: batches.append(ctx.train_data), steps=repeats)
    return batches[0] if repeats == 1 else batches


def goals_by_position(batches):
    goals = {}
    for batch in batches:
        goals.setdefault(batch.obs.achieved_goal.item(), []).append(batch.obs.desired_goal.item())
    return goals


def test_final_relabels_a_copy_and_keeps_the_original():
    batch = draw([MISSED], *FINAL)
    assert listed(batch.obs, "desired_goal") == listed(batch.next_obs, "desired_goal") == [3, 3, 3, 9, 9, 9]
    assert listed(batch, "reward") == [-1, -1, 0, -1, -1, -1]
    assert listed(batch, "terminated") == [False, False, True, False, False, False]
    assert listed(batch, "discount") == [0.5, 0.5, 0, 0.5, 0.5, 0.5]


def test_relabelling_comes_before_the_n_step_sum():
    assert listed(draw([MISSED], *FINAL, "policy.nstep=3"), "reward") == [-1.5, -1, 0, -1.75, -1.5, -1]


def test_a_window_ends_where_its_new_goal_is_first_reached():
    batch = draw([walk([0, 1, 2, 1], goal=9, end="truncated")], *FINAL, "policy.nstep=3")
    assert listed(batch, "reward")[:3] == [0, -1, 0]


@pytest.mark.parametrize(("env", "setting"), [(EndingLine, "seed=0"), (Line, "her.terminal_reward=0")])
def test_a_row_that_reached_its_real_goal_is_not_terminal_under_another(env, setting):
    solved = walk([0, 1, 2], goal=2, end="terminated")
    batch = to_arrays(draw([solved], "her.strategy=episode", "her.copies=30", "her.episode_size=1", setting, env=env))
    missed = (batch.obs.achieved_goal[:, 0] == 1) & (batch.obs.desired_goal[:, 0] == 1)
    rows = zip(
        batch.reward[missed], batch.terminated[missed], batch.truncated[missed], batch.discount[missed], strict=True
    )
    assert set(rows) == {(-1, False, True, 0.5)}


def test_no_termination_is_added_where_success_does_not_end_episodes():
    assert listed(draw([MISSED], *FINAL, env=Line), "reward", "terminated") == [[-1, -1, 0, -1, -1, -1], [False] * 6]


def test_an_ending_that_was_not_the_goals_doing_stays():
    fell = walk([0, 1, 2], goal=9, end="terminated")
    batch = to_arrays(draw([fell], "her.strategy=episode", "her.copies=30", "her.episode_size=1"))
    assert batch.terminated[batch.obs.achieved_goal[:, 0] == 1].all()


def test_a_termination_that_cannot_be_recomputed_is_an_error():
    with pytest.raises(ConfigError, match="compute_terminated.*her.terminal_reward"):
        draw([walk([0, 1], goal=1, end="terminated")], *FINAL, env=Line)


@pytest.mark.parametrize(
    ("strategy", "goals"), [("future", {12, 13, 14}), ("final", {14}), ("episode", {11, 12, 13, 14})]
)
def test_goals_come_evenly_from_the_rows_own_episode_when_the_ring_wraps(strategy, goals):
    pushes = [MISSED, walk([10, 11, 12, 13, 14], goal=99)]
    drawn = goals_by_position(draw(pushes, f"her.strategy={strategy}", size=5, repeats=2500))
    assert set(drawn) == {2, 10, 11, 12, 13}
    assert set(drawn[2]) == {3, 9}  # the rest of the first episode is overwritten
    shares = {goal: np.mean(np.array(drawn[11]) == goal) for goal in set(drawn[11])}
    assert shares == pytest.approx({99: 0.2} | dict.fromkeys(goals, 0.8 / len(goals)), abs=0.07)


@pytest.mark.parametrize("setting", ["her.episode_size=2", "policy.learn.batch_size=4", "policy.learn.warmup_steps=9"])
def test_too_little_data_warns_once_and_gives_nothing(setting, said):
    assert draw([MISSED], "her.copies=4", setting, repeats=3) == [None] * 3
    assert said("too little data") == [True]


class OneGoalAtATime(Line):
    def compute_reward(self, achieved, goal, info):
        return float(np.array_equal(achieved, goal)) - 1

    def compute_terminated(self, achieved, goal, info):
        return bool(np.linalg.norm(achieved - goal) < 0.5)


def test_functions_that_were_written_for_one_goal_are_called_for_each(said):
    batch = draw([MISSED], *FINAL, env=OneGoalAtATime)
    assert listed(batch, "reward", "terminated") == [[-1, -1, 0, -1, -1, -1], [False, False, True, False, False, False]]
    assert said("HER is slower") == [True]


class TwoRewards(Line):
    def compute_reward(self, achieved, goal, info):
        return np.zeros(2)


@pytest.mark.parametrize(
    ("env", "message"), [(Counter, "Dict observation with 'achieved_goal'"), (TwoRewards, "one value per row")]
)
def test_an_environment_that_her_cannot_use_is_refused(env, message):
    with pytest.raises(ConfigError, match=message):
        draw([], "her.copies=4", env=env)


@pytest.mark.parametrize(("factor", "warnings"), [(1, []), (10, [True])])
def test_rewards_that_compute_reward_does_not_give_are_warned_of(factor, warnings, said):
    draw([MISSED | {"reward": factor * MISSED["reward"]}], *FINAL, repeats=3)
    assert said("differ from its compute_reward") == warnings
