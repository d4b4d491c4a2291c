"""Runs a workload on Stable-Baselines3 or on its JAX twin SBX, and prints the same JSON as `treadle train --json`.

    python benchmarks/sb3.py {stable_baselines3,sbx} benchmarks/workloads/ppo-cartpole.yaml seed=1

Every setting is read from the workload's file, so the two sides cannot drift apart.
"""

import json
import math
import sys
from importlib import import_module
from time import perf_counter

import torch
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, create_mlp
from stable_baselines3.common.vec_env import DummyVecEnv

from engine.config.schedules import value_at
from engine.envs.sources import env_factory
from treadle import load_config


def vector_env(cfg, count):
    return DummyVecEnv([env_factory(cfg.env.id, cfg.env.kwargs, count)] * count)


def scheduled(value, cfg):
    return (
        (lambda remaining: value_at(value, (1 - remaining) * cfg.run.env_steps)) if isinstance(value, list) else value
    )


class Evaluator(BaseCallback):
    """Evaluates when Treadle would, and stops at `eval.stop_value`."""

    def __init__(self, cfg):
        super().__init__()
        self.settings, self.envs, self.seconds = cfg.eval, vector_env(cfg, cfg.eval.num_envs), 0.0
        self.envs.seed(cfg.seed + 10_000)

    def mean_return(self):
        start = perf_counter()
        mean, _ = evaluate_policy(self.model, self.envs, self.settings.episodes, warn=False)
        self.seconds += perf_counter() - start
        return float(mean)

    def _on_step(self):
        due = self.num_timesteps % (self.settings.every or math.inf) == 0
        return not due or self.mean_return() < self.settings.stop_value


def shared_settings(library, cfg):
    policy = cfg.policy
    if library.__name__ == "sbx":
        activation = getattr(import_module("flax.linen"), policy.model.activation)
    else:
        activation = {"tanh": torch.nn.Tanh, "relu": torch.nn.ReLU}[policy.model.activation]
    return {
        "env": vector_env(cfg, cfg.env.num_envs),
        "gamma": policy.discount_factor,
        "batch_size": policy.learn.batch_size,
        "learning_rate": scheduled(policy.learn.learning_rate, cfg),
        **({"max_grad_norm": policy.learn.grad_clip} if policy.learn.grad_clip else {}),
        "policy_kwargs": {"net_arch": policy.model.hidden_sizes or [], "activation_fn": activation},
        "seed": cfg.seed,
        "device": "cpu",
    }


def replay_settings(library, cfg):
    policy = cfg.policy
    return {
        "buffer_size": cfg.replay.size,
        "learning_starts": policy.learn.warmup_steps,
        "train_freq": policy.collect.steps_per_env,
        "gradient_steps": round(policy.collect.steps_per_env * policy.learn.updates_per_step),
        **shared_settings(library, cfg),
    }


class Trunk(BaseFeaturesExtractor):
    """The layers before the memory."""

    def __init__(self, space, net_arch, activation_fn):
        super().__init__(space, net_arch[-1])
        self.layers = torch.nn.Sequential(*create_mlp(space.shape[0], 0, net_arch, activation_fn))

    def forward(self, obs):
        return self.layers(obs)


def ppo(library, cfg):
    policy, settings = cfg.policy, shared_settings(library, cfg)
    kind, network = library.PPO, "CnnPolicy" if policy.model.hidden_sizes is None else "MlpPolicy"
    if policy.model.memory == "lstm":  # as Treadle's: a trunk, one memory for actor and critic, and linear heads
        kind, network = import_module("sb3_contrib").RecurrentPPO, "MlpLstmPolicy"
        trunk = {"features_extractor_class": Trunk, "features_extractor_kwargs": settings["policy_kwargs"]}
        memory = {"lstm_hidden_size": policy.model.memory_size, "shared_lstm": True, "enable_critic_lstm": False}
        settings["policy_kwargs"] = {**trunk, **memory, "net_arch": []}
    return kind(
        network,
        n_steps=policy.collect.steps_per_env,
        n_epochs=policy.learn.epochs,
        gae_lambda=policy.gae_lambda,
        clip_range=scheduled(policy.learn.clip_range, cfg),
        ent_coef=policy.learn.entropy_weight,
        **settings,
    )


def dqn(library, cfg):
    policy = cfg.policy
    (_, first_epsilon), (decay_steps, last_epsilon) = policy.explore.epsilon
    her = cfg.her and {
        "replay_buffer_class": HerReplayBuffer,
        "replay_buffer_kwargs": {"n_sampled_goal": cfg.her.copies, "goal_selection_strategy": cfg.her.strategy},
    }
    settings = replay_settings(library, cfg)
    if library.__name__ == "sbx":
        del settings["max_grad_norm"]  # it cannot clip, and so does a little less work
    return library.DQN(
        "MultiInputPolicy" if her else "MlpPolicy",
        target_update_interval=policy.learn.target_period,
        exploration_initial_eps=first_epsilon,
        exploration_final_eps=last_epsilon,
        exploration_fraction=decay_steps / cfg.run.env_steps,
        **(her or {}),
        **settings,
    )


def sac(library, cfg):
    return library.SAC("MlpPolicy", tau=cfg.policy.learn.target_tau, **replay_settings(library, cfg))


def optimizer_steps(model):
    """Reading JAX's count also waits for the work that it still has queued."""
    for critic in ("qf_state", "vf_state"):
        if hasattr(model.policy, critic):
            return int(getattr(model.policy, critic).step)
    optimizer = getattr(model, "critic", model.policy).optimizer
    return int(next(iter(optimizer.state.values()))["step"])


def main():
    library, cfg = import_module(sys.argv[1]), load_config(*sys.argv[2:])
    model = {"ppo": ppo, "dqn": dqn, "sac": sac}[cfg.policy.type](library, cfg)
    evaluator, start = Evaluator(cfg), perf_counter()
    evaluator.init_callback(model)
    model.learn(cfg.run.env_steps, evaluator if cfg.eval.every else None)
    counts = {"env_steps": model.num_timesteps, "updates": optimizer_steps(model)}
    counts["train_seconds"] = perf_counter() - start - evaluator.seconds
    print(json.dumps({**counts, "eval_return": evaluator.mean_return(), "version": library.__version__}))


if __name__ == "__main__":
    main()
