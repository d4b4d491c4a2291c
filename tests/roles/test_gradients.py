"""A3C: collectors compute the gradients."""

from pathlib import Path

import pytest
import torch
from gymnasium import spaces

import middleware as m
import treadle
from engine import ConfigError, WiringError, checkpoint, make_envs, task
from engine.distributed.shared_memory import Memory, new_memory
from policies import A3CPolicy, DQNPolicy
from policies.execution.hogwild import SharedModel
from tests.helpers import config
from tests.roles.parts import rows_of, train

PLAIN = ("policy.model.memory=none", "run.env_steps=400")


def a3c(seed):
    return A3CPolicy(spaces.Box(-1, 1, (3,)), spaces.Discrete(2), seed=seed, compile=False)


def gradients(policy, size):
    return {name: [torch.full_like(p, size) for p in each.parameters] for name, each in policy.optimizers.items()}


def test_workers_step_one_model_with_one_optimiser():
    memory, (parent, first, second), alone = Memory(new_memory()), map(a3c, range(3)), a3c(0)
    shared = SharedModel(parent, memory)
    workers = [SharedModel(each, memory, shared.offset) for each in (first, second)]
    before = second.get_weights()
    for worker, size in zip(workers, (1.0, -3.0), strict=True):  # the second step depends on the first one's moments
        worker.apply(gradients(alone, size))
        alone.apply_gradients(gradients(alone, size))
    torch.testing.assert_close(second.get_weights(), before, atol=0, rtol=0)  # steady until it pulls
    shared.pull()
    torch.testing.assert_close(parent.get_weights(), alone.get_weights(), atol=0, rtol=0)
    states = [each.state_dict()["updater"]["optimizers"] for each in (parent, alone)]
    torch.testing.assert_close(*states, atol=0, rtol=0)
    for each in (shared, *workers):
        each.release()
    memory.close()


@pytest.mark.parametrize("lockstep", [False, True])
def test_the_parent_ends_with_the_workers_updates(lockstep):
    """Without lockstep the workers step the shared model, and with it they send their gradients."""
    result = train("a3c", *PLAIN, "run.collectors=2", f"run.lockstep={lockstep}")
    saved = checkpoint.load(checkpoint.latest(Path(result.run_dir)))["parts"]["policy"]["updater"]
    (optimizer,) = saved["optimizers"].values()
    steps = round((optimizer["decays"][1].log() / torch.tensor(0.999).log()).item())
    assert result.updates == saved["count"] == 400 // 20
    assert abs(steps - result.updates) <= (0 if lockstep else 4)  # two rollouts each may be under way
    assert "train/loss" in rows_of(result.run_dir)[-1]


def test_one_worker_makes_the_updates_of_a2c():
    same = ("run.collectors=0", "env.num_envs=2", "policy.learn.learning_rate=1e-3")
    weights = [treadle.load(train(preset, *PLAIN, *same).run_dir) for preset in ("a3c", "a2c")]
    torch.testing.assert_close(*(agent.policy.get_weights() for agent in weights))


def test_a_reward_model_is_refused_where_no_learner_sees_the_rewards():
    with pytest.raises(ConfigError, match="collectors send gradients"):
        train("a3c", "reward_model.type=rnd")


@pytest.mark.parametrize(
    ("kind", "stages", "message"),
    [
        (A3CPolicy, [m.gradient_worker], "Put gradient_applier"),
        (A3CPolicy, [m.gradient_applier], "Put gradient_worker"),
        (DQNPolicy, [m.gradient_worker, m.gradient_applier], "needs replay"),
    ],
)
def test_gradient_stages_that_do_not_fit_are_refused(kind, stages, message):
    cfg = config("a3c" if kind is A3CPolicy else "dqn", "run.collectors=0")
    with task.start(cfg):
        envs = make_envs(cfg)
        policy = kind(envs.observation_space, envs.action_space, cfg.policy)
        for each in [m.StepCollector(cfg, policy, envs), *(make(policy) for make in stages)]:
            task.use(each)
        with pytest.raises(WiringError, match=message):
            task.check()
