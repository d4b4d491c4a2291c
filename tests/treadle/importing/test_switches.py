"""The settings that an imported model may need: `env.frame_padding` and `policy.model.share_encoder`."""

import numpy as np
import pytest
import torch

import treadle
from engine import ConfigError, Task, make_envs
from engine.data.columns import Columns
from engine.envs.frames import stacked_tensor_step
from policies import PPOPolicy
from tests.treadle.importing.envs import ACTIONS, OBSERVATIONS, naming
from treadle.inference.exporting import _Acting

ZEROS = ["env.frame_stack=3", "env.frame_padding=zeros"]


def test_each_episode_starts_after_zeros():
    cfg = treadle.load_config("ppo", *naming(), *ZEROS, "env.num_envs=1")
    with Task().start(cfg):
        envs = make_envs(cfg)
        stacks = [envs.reset(), *(envs.step(np.zeros(1, int)).obs for _ in range(7))]
    assert [int(stack[0].any(axis=1).sum()) for stack in stacks] == [1, 2, 3, 3, 3, 3, 1, 2]
    assert all(stack[0, -1].any() for stack in stacks)


def test_so_does_one_in_tensors():
    outcome, starting = (
        Columns(obs=torch.tensor([[7], [5]]), next_obs=torch.tensor([[4], [5]])),
        torch.tensor([True, False]),
    )
    stacks = torch.tensor([[1], [2], [3]]).expand(2, 3, 1)
    step = stacked_tensor_step(outcome, stacks, lambda *pair: torch.where(starting[:, None, None], *pair), "zeros")
    assert step.obs[..., 0].tolist() == [[0, 0, 7], [2, 3, 5]]


def test_a_loaded_agent_and_its_export_pad_alike():
    brief = ["run.env_steps=8", "policy.collect.steps_per_env=8", "eval.episodes=1", "run.compile=false"]
    agent = treadle.load(treadle.train("a2c", *naming(acts="arm"), *ZEROS, *brief, progress=False).run_dir)
    expected = agent.policy.compute_actions(np.float32([[[0] * 3, [0] * 3, [1] * 3]]), explore=False)[0]
    np.testing.assert_allclose(agent.act([1, 1, 1]), expected[0])
    state = Columns(started=torch.tensor([False]), frames=torch.rand(1, 3, 3))
    exported = _Acting(agent).step(Columns(obs=torch.ones(1, 3), state=state))
    np.testing.assert_allclose(exported.action.detach(), expected, rtol=1e-6)


def test_a_critic_with_its_own_encoder_trains_none_of_the_actors_weights():
    policy = PPOPolicy(OBSERVATIONS["planes"], ACTIONS["choice"], {"model": {"share_encoder": False}}, compile=False)
    policy.model.value(torch.full((2, 2, 36, 40), 9, dtype=torch.uint8)).sum().backward()
    reached = {name.partition(".")[0] for name, weight in policy.model.named_parameters() if weight.grad is not None}
    assert reached == {"critic", "critic_encoder"}


@pytest.mark.parametrize(
    "overrides",
    [
        ["env.frame_padding=zeros"],
        ["policy.model.share_encoder=false"],
        ["policy.model.share_encoder=false", "policy.model.memory=lstm"],
        ["policy.model.share_encoder=false", "policy.type=ppo-gsde"],
    ],
)
def test_a_switch_that_would_do_nothing_is_refused(overrides):
    with pytest.raises(ConfigError, match=overrides[0].partition("=")[0].rpartition(".")[2]):
        treadle.train("ppo", *naming(acts="arm"), *overrides)
