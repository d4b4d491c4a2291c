import pytest
import torch

from engine import ConfigError, Context, WiringError
from middleware import consensus_mixer
from middleware.multi_agent.consensus import mixing_matrix
from tests.multi_agent.parts import collecting, config

PATH = "policy.graph=[[agent_0, agent_1], [agent_1, agent_2]]"


def test_metropolis_weights():
    def thirds(graph, names):
        return (3 * mixing_matrix(graph, list(names))).round(decimals=4).tolist()

    assert thirds("ring", "abcd") == [[1, 1, 0, 1], [1, 1, 1, 0], [0, 1, 1, 1], [1, 0, 1, 1]]
    assert thirds([["a", "b"], ["c", "b"], ["b", "a"], ["a", "a"]], "abc") == [[2, 1, 0], [1, 1, 1], [0, 1, 2]]
    assert thirds("complete", "abc") == [[1, 1, 1]] * 3
    assert thirds("ring", "ab") == [[1.5, 1.5]] * 2
    assert thirds([], "ab") == [[3, 0], [0, 3]]
    with pytest.raises(ConfigError, match="policy.graph: no policy is named 'c'"):
        mixing_matrix([["a", "c"]], ["a", "b"])


def test_rounds_on_a_path_of_three():
    bare = ("env.kwargs.agents=3", "policy.model.hidden_sizes=[]", "policy.learn.learning_rate=0.5")
    with collecting(config("networked-pg", "treadle.games.arms", PATH, *bare)) as run:
        mix, biases = consensus_mixer(run.policies), [each.model.actor.layers[0].bias for each in run.policies.values()]
    for bias, start in zip(biases, (9, 0, 0), strict=True):
        bias.data.fill_(start)

    def after(*by_policy):
        """The weights and the trackers, given each collector's gradient for each policy."""
        updates = [[{"gradients": {"model": [None, torch.full((4,), each)]}} for each in own] for own in by_policy]
        mix(Context(gradients=dict(zip(run.policies, updates, strict=True))))
        return pytest.approx(
            [*(bias[0].item() for bias in biases), *mix.state_dict()["trackers"][:, -1].tolist()], abs=1e-5
        )

    # W is [[2, 1, 0], [1, 1, 1], [0, 1, 2]] / 3. First y = g, and W θ = [6, 3, 0].
    assert after([6.0], [0.0], [-8.0, -4.0]) == [3, 3, 3, 6, 0, -6]
    # W y = [4, 0, -4], and the gradients change by [-4, 2, 0], since the last policy has no new one.
    assert after([2.0], [2.0], []) == [3, 2, 5, 0, 2, -4]  # y and g both sum to -2
    assert after([], [], []) == [3, 2, 5, 0, 2, -4]


def test_all_start_alike_and_none_steps_alone(said):
    with collecting(config("networked-pg", "treadle.games.arms", PATH)) as run:
        consensus_mixer(run.policies)
    first, second = run.policies["agent_0"], run.policies["agent_1"]
    torch.testing.assert_close(first.get_weights(), second.get_weights())
    assert said("no path from agent_0 to agent_3") == [True]
    with pytest.raises(WiringError, match="consensus_mixer"):
        first.apply_gradients({"model": [torch.zeros_like(each) for each in first.model.parameters()]})
