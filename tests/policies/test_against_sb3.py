"""From the same weights, batch and noise, our updates are those of Stable-Baselines3."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from engine.data.batch import to_arrays, to_tensors
from policies import DQNPolicy, PPOPolicy, SACPolicy, TD3Policy
from tests.policies.batches import THREE, VECTOR, random_batch

sb3 = pytest.importorskip("stable_baselines3", reason="needs the extra `benchmark`")

ARM = spaces.Box(np.float32([0, -1]), np.float32([10, 3]))
SIZES, RATE, ROWS = [16, 16], 0.01, 32
# Adam's first steps keep only a gradient's sign. With an epsilon this large they follow its size too.
EPSILON = 0.1


def theirs(algorithm, action_space, activation=nn.ReLU, **settings):
    env = gym.Env()
    env.observation_space, env.action_space = VECTOR, action_space
    network = {"net_arch": SIZES, "activation_fn": activation, "optimizer_kwargs": {"eps": EPSILON}}
    model = algorithm("MlpPolicy", env, RATE, batch_size=ROWS, gamma=0.9, policy_kwargs=network, seed=0, **settings)
    model.set_logger(sb3.common.logger.Logger(None, []))
    return model


def ours(policy_class, action_space, learn=None, **settings):
    learn = {"learning_rate": RATE, "adam_epsilon": EPSILON, **(learn or {})}
    cfg = {"discount_factor": 0.9, "model": {"hidden_sizes": SIZES}, "learn": learn, **settings}
    return policy_class(VECTOR, action_space, cfg, seed=0, compile=False)


def weights(*modules):
    return [parameter for module in modules for parameter in module.parameters()]


def in_step(pairs):
    """Give their weights our values. The result asserts that both have since moved, and alike."""
    pairs = [(own, other) for owns, others in pairs for own, other in zip(owns, others, strict=True)]
    with torch.no_grad():
        for own, other in pairs:
            other.copy_(own)
    before = [own.detach().clone() for own, _ in pairs]

    def check():
        for start, (own, other) in zip(before, pairs, strict=True):
            assert not torch.equal(own, start)
            torch.testing.assert_close(own - start, (other - start).reshape(own.shape), rtol=1e-3, atol=2e-7)

    return check


def update_both(policy, model, seed, noise=()):
    batch = random_batch(policy, ROWS, seed)
    del batch["weight"]
    rows = to_tensors(batch)
    discrete = isinstance(policy.action_space, spaces.Discrete)
    action = rows.action[:, None] if discrete else torch.as_tensor(model.policy.scale_action(batch.action))
    ended, reward = rows.terminated.float()[:, None], rows.reward[:, None]
    samples = sb3.common.type_aliases.ReplayBufferSamples(rows.obs, action, rows.next_obs, ended, reward)
    model.replay_buffer.sample = lambda *_, **__: samples
    torch.manual_seed(seed)
    policy.learn_on_batch({**batch, **{name: torch.randn(ROWS, 2) for name in noise}})
    torch.manual_seed(seed)
    model.train(1, ROWS)


def test_dqn():
    policy = ours(DQNPolicy, THREE, {"grad_clip": 0.1}, double=False, dueling=False)
    model = theirs(sb3.DQN, THREE, buffer_size=ROWS, max_grad_norm=0.1)
    check = in_step([(weights(policy.model), weights(model.q_net))])
    in_step([(weights(policy.target), weights(model.q_net_target))])
    for seed in range(3):
        update_both(policy, model, seed)
        check()


def test_td3():
    policy, model = ours(TD3Policy, ARM, {"target_tau": 0.3}), theirs(sb3.TD3, ARM, buffer_size=ROWS, tau=0.3)
    model.critic.optimizer.param_groups[0]["eps"] *= 2  # it adds the two critics' losses, where we average them
    online, target = weights(model.actor, model.critic), weights(model.actor_target, model.critic_target)
    check = in_step([(weights(policy.model), online), (weights(policy.target), target)])
    for seed in range(4):
        update_both(policy, model, seed, ["next_normal"])
        if seed:  # the actor and the targets first move in the second
            check()


def test_sac():
    policy, model = ours(SACPolicy, ARM, {"target_tau": 0.3}), theirs(sb3.SAC, ARM, buffer_size=ROWS, tau=0.3)
    model.ent_coef_optimizer.param_groups[0]["eps"] = EPSILON
    *trunk, head_weight, head_bias = weights(policy.model.actor)
    heads = [part.detach()[rows] for rows in (slice(2), slice(2, 4)) for part in (head_weight, head_bias)]
    check = in_step(
        [
            ([*trunk, *heads], weights(model.actor.latent_pi, model.actor.mu, model.actor.log_std)),
            (weights(policy.model.critics, policy.target), weights(model.critic, model.critic_target)),
            ([policy.model.temperature_log_scale], [model.log_ent_coef]),
        ]
    )
    for seed in range(3):
        update_both(policy, model, seed, ["normal", "next_normal"])
        check()


def test_ppo():
    policy = ours(PPOPolicy, THREE, {"entropy_weight": 0.01, "clip_range": 0.002})
    model = theirs(sb3.PPO, THREE, nn.Tanh, n_steps=ROWS, n_epochs=1, ent_coef=0.01, clip_range=0.002)
    nets, network = model.policy.mlp_extractor, model.policy
    others = weights(nets.policy_net, network.action_net, nets.value_net, network.value_net)
    check = in_step([(weights(policy.model.actor, policy.model.critic), others)])
    batch = to_arrays(random_batch(policy, ROWS))
    names = ("obs", "action", "value", "log_prob", "advantage", "value_target")
    samples = sb3.common.type_aliases.RolloutBufferSamples(*(torch.as_tensor(batch[name]) for name in names))
    model.rollout_buffer.get = lambda _: [samples]
    for _ in range(4):
        policy.learn_on_batch(batch)
        model.train()
        check()
    assert model.logger.name_to_value["train/clip_fraction"] > 0
