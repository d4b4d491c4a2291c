"""Each agent has its own trajectory, with all of its rewards and its own ending."""

from functools import partial

import numpy as np
import pytest
from pettingzoo.utils import BaseParallelWrapper

from engine import ConfigError, ReplayBuffer, TreadleError, WiringError
from middleware import data_pusher, episode_joiner, postprocessor, trainer
from tests.multi_agent.games import Turns, Visits
from tests.multi_agent.parts import collecting, config, valid


def test_one_agent_terminates_and_the_other_is_truncated_later():
    with collecting(cfg := config("pg", Visits)) as run:
        a, b = run.keep("a"), run.keep("b")
        returns = run.keep("a", "train_data", episode_joiner(), postprocessor(cfg, run.policies["a"]))
        logged = {}
        run.task.use(lambda ctx: logged.update(ctx.metrics))
        run.task.run(max_step=1)
    assert (valid(a[0], "reward"), valid(a[0], "discount"), returns[0].returns.tolist()) == ([1, 5], [0.5, 0], [3.5, 5])
    assert (valid(b[0], "obs"), valid(b[0], "next_obs")) == ([10, 11, 12, 13], [11, 12, 13, 14])
    assert (valid(b[0], "discount"), valid(b[0], "truncated")) == ([0.5] * 4, [False, False, False, True])
    assert run.envs.example.asked[-6:] == ["reset", "ab", "ab", "b", "b", "reset"]
    assert (run.task.ctx.env_step, run.task.ctx.env_episode, logged["collect/agent_steps"]) == (4, 1, [6])
    assert [logged[f"collect/return{each}"] for each in ("/a", "/b", "")] == [[6], [8], [7]]


def test_a_late_agent_shares_a_policy_and_has_a_stream_and_a_memory_of_its_own():
    env = partial(Visits, {"a": (0, 3, "terminated"), "b": (1, 3, "truncated")})
    memory = ("policy.model.memory=gru", "policy.model.memory_size=2")
    with collecting(config("a2c", env, "agents.mapping=shared", "env.num_envs=2", *memory, steps=6)) as run:
        kept = run.keep("shared")
        run.task.run(max_step=1)
    assert [valid(kept[0], "obs", stream) for stream in range(4)] == [[0, 1, 2] * 2, [11, 12] * 2] * 2
    assert valid(kept[0], "reward", 1) == [5, 1] * 2
    remembers = kept[0].state_in.hidden.any(2)
    assert remembers[:, :2].T.tolist() == [[False, True, True] * 2, [False, False, True] * 2]


def test_a_move_gets_all_that_is_paid_until_its_agents_next_turn_even_across_fragments():
    with collecting(config("ppo", Turns, steps=1)) as run:
        kept = {name: run.keep(name) for name in "xo"}
        run.task.run(max_step=5)

    def joined(name, column):
        return [value for fragment in kept[name] for value in valid(fragment, column)]

    columns = ("obs", "next_obs", "reward", "terminated")
    assert [joined("x", each) for each in columns] == [[0, 2, 4], [2, 4, 5], [1 + 20, 3 + 40, 5], [False, False, True]]
    assert [joined("o", each) for each in columns] == [[1, 3], [3, 5], [10 + 2 + 30, 4 + 50], [False, True]]


def test_replay_holds_only_the_policys_own_rows_and_no_window_crosses_an_ending():
    with collecting(cfg := config("dqn", Visits, steps=3)) as run:
        run.keep("a", "trajectories", data_pusher(cfg, buffer_ := ReplayBuffer(50)))
        run.task.run(max_step=4)
    windows = buffer_.sample(50, run.policies["a"].rng, length=3)
    assert len(buffer_) == 6
    assert set(map(tuple, (windows.reward * windows.valid).tolist())) == {(1, 5, 0), (5, 0, 0)}


def test_a_policy_with_no_rows_skips_its_update():
    env = partial(Visits, {"a": (0, 6, "truncated"), "b": (4, 6, "truncated")})
    with collecting(cfg := config("a2c", env, steps=2)) as run:
        late = run.policies["b"]
        kept = run.keep("b", "train_data", postprocessor(cfg, late), trainer(cfg, late))
        run.task.run(max_step=3)
    assert ([each is None for each in kept], late.updates) == ([True, True, False], 1)
    assert all(each.isfinite().all() for each in late.get_weights().values())


def test_a_single_agent_stage_outside_for_policy_is_refused():
    with collecting(cfg := config("a2c", Visits)) as run:
        run.task.use(postprocessor(cfg, run.policies["a"]))
        with pytest.raises(WiringError, match="Put it in for_policy"):
            run.task.run(max_step=1)
        with pytest.raises(ConfigError, match="no policy is named 'c'"):
            run.keep("c")


class Pays(BaseParallelWrapper):
    def __init__(self, env, reward):
        super().__init__(env)
        self.reward = reward

    def step(self, actions):
        obs, rewards, *rest = self.env.step(actions)
        return obs, dict.fromkeys(rewards, self.reward), *rest


def rewards_under_wrapper(reward):
    wrappers = [{"type": f"{__name__}:Pays", "kwargs": {"reward": reward}}]
    with collecting(config("a2c", {"id": Visits, "wrappers": wrappers})) as run:
        kept = run.keep("a")
        run.task.run(max_step=1)
    return valid(kept[0], "reward")


def test_wrappers_apply_and_a_bad_reward_is_named():
    assert rewards_under_wrapper(7) == [7, 7]
    for reward in (np.inf, [1, 2]):
        with pytest.raises(TreadleError, match=r"gave a a reward of inf|a's reward should be one number"):
            rewards_under_wrapper(reward)


@pytest.mark.parametrize(
    ("part", "value", "words"),
    [
        (1, 1.0, "each a dict by agent"),
        (2, False, "each a dict by agent"),
        (1, {"team": 1}, "'team' that is not among"),
    ],
)
def test_a_step_that_is_not_by_agent_is_named(part, value, words):
    class Faulty(Visits):
        def step(self, actions):
            *parts, _ = super().step(actions)
            return *parts[:part], value, *parts[part + 1 :], None

    with collecting(config("pg", Faulty)) as run:
        run.keep("a")
        with pytest.raises(ConfigError, match=words):
            run.task.run(max_step=1)


def test_a_mask_that_only_the_second_mover_has_is_obeyed():
    class Handicap(Turns):
        def reset(self, seed=None, options=None):
            super().reset()
            self.infos["o"] = {"action_mask": [0, 1]}

    with collecting(config("pg", Handicap, steps=20)) as run:
        free, bound = run.keep("x"), run.keep("o")
        run.task.run(max_step=1)
    assert (set(valid(free[0], "action")), set(valid(bound[0], "action"))) == ({0, 1}, {1})


@pytest.mark.parametrize("wanted", [True, False])
def test_a_mask_that_no_reset_gives_is_pointed_out(wanted, said):
    class Late(Visits):
        def step(self, actions):
            return *super().step(actions)[:4], {"b": {"action_mask": [0, 1]}}

    with collecting(config("pg", Late, f"env.mask_from_info={wanted}")) as run:
        run.keep("b")
        run.task.run(max_step=1)
    assert said("info['action_mask'] is not used") == [True] * wanted


def test_an_episode_that_cannot_be_played_again_is_not_joined_to_the_next(said):
    class Unseeded(Visits):
        def reset(self, seed=None, options=None):
            return super().reset()

    cfg, state = config("pg", partial(Unseeded, noise=True), steps=3), None
    for iterations in (1, 2):
        with collecting(cfg) as run:
            episodes = run.keep("b", "episodes", episode_joiner())
            if state:
                run.task.load_state_dict(state)
            run.task.run(max_step=iterations)
            state = run.task.state_dict()
    assert said("no episode ended") == [True, False]  # in the first run
    assert said("cannot go on from where it was saved") == [False, True]
    assert [each.valid.sum() for each in episodes if each is not None] == [4]
