from functools import cache, partial

import numpy as np
import pytest

import treadle
from tests.learning.checks import SEEDS, check, rows, train, train_small
from tests.multi_agent.games import Openings

pytestmark = pytest.mark.learning
LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]


def share_of_openings_refuted(seed, past_share=0.5):
    stage = {"type": "SelfPlayCollector", "replace": "StepCollector", "kwargs": {"past_share": past_share}}
    settings = ["env.type=pettingzoo", "agents.mapping=separate", "run.env_steps=8000", "eval.episodes=1"]
    settings += ["policy.collect.steps_per_env=8", "policy.learn.epochs=2", "policy.model.hidden_sizes=[]"]
    settings += ["policy.learn.learning_rate=0.02", "agents.policies.first.learn.learning_rate=0.5"]
    result = train_small("ppo", seed, *settings, env=Openings, stages={"self_play": stage})
    chances = treadle.load(result.run_dir).policy["second"].model(rows(*range(1, 8))[:, None]).softmax(1)
    return round(chances[range(7), range(1, 8)].mean().item(), 2)


def test_past_policies_keep_asking_what_the_present_one_has_given_up():
    measure = share_of_openings_refuted
    check(measure, lambda share: share > 0.5, ablation=partial(measure, past_share=0))


def has_won(cells):
    return any(cells.issuperset(line) for line in LINES)


def moves(own, other):
    return [] if has_won(other) else [cell for cell in range(9) if cell not in own | other]


@cache
def minimax(own, other):
    """The game's value for the side that is to move."""
    return max((-minimax(other, own | {cell}) for cell in moves(own, other)), default=-has_won(other))


def games_lost(agent, side, perfect):
    """Over every way that the opponent can play: perfectly, or at all. Also gives how many games that is."""

    @cache
    def count(own, other, agent_moves):
        if not (free := moves(own, other)):
            return np.array([agent_moves and has_won(other), 1])
        if agent_moves:
            board = np.int8([[cell in own, cell in other] for cell in range(9)]).reshape(3, 3, 2)
            obs = {"observation": board, "action_mask": np.int8([cell in free for cell in range(9)])}
            free = [int(agent.act(obs, agent=f"player_{side + 1}"))]
        elif perfect:
            free = [cell for cell in free if -minimax(other, own | {cell}) == minimax(own, other)]
        return sum(count(other, own | {cell}, not agent_moves) for cell in free)

    return count(frozenset(), frozenset(), side == 0).tolist()


@pytest.mark.parametrize("seed", SEEDS)
def test_tic_tac_toe_never_loses_to_minimax_from_either_side(seed):
    agent = treadle.load(train("dqn-tictactoe", seed).run_dir)
    to_minimax, to_anyone = ([games_lost(agent, side, perfect) for side in (0, 1)] for perfect in (True, False))
    print(f"[lost, of] by side: {to_minimax} to minimax, and {to_anyone} to any opponent")
    assert [lost for lost, _ in to_minimax] == [0, 0]
