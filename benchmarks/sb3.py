"""Runs a workload on Stable-Baselines3 or on its JAX twin SBX, and prints the same JSON as `treadle train --json`.

    python benchmarks/sb3.py {stable_baselines3,sbx} benchmarks/workloads/ppo-cartpole.yaml seed=1

Every setting is read from the workload's file, so the two sides cannot drift apart.
"""

import json
import sys
from functools import partial
from importlib import import_module
from time import perf_counter

import gymnasium as gym
import torch
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv

from treadle import load_config
from treadle.envs import BitFlip


def vector_env(cfg, count):
    make = partial(BitFlip if cfg.env.id == "treadle.envs:BitFlip" else partial(gym.make, cfg.env.id), **cfg.env.kwargs)
    return DummyVecEnv([make] * count)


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
        "learning_rate": policy.learn.learning_rate,
        **({"max_grad_norm": policy.learn.grad_clip} if policy.learn.grad_clip else {}),
        "policy_kwargs": {"net_arch": policy.model.hidden_sizes, "activation_fn": activation},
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


def ppo(library, cfg):
    policy = cfg.policy
    return library.PPO(
        "MlpPolicy",
        n_steps=policy.collect.steps_per_env,
        n_epochs=policy.learn.epochs,
        gae_lambda=policy.gae_lambda,
        clip_range=policy.learn.clip_range,
        **shared_settings(library, cfg),
    )


def dqn(library, cfg):
    policy = cfg.policy
    (_, first_epsilon), (decay_steps, last_epsilon) = policy.explore.epsilon
    her = cfg.her and {
        "replay_buffer_class": HerReplayBuffer,
        "replay_buffer_kwargs": {"n_sampled_goal": cfg.her.copies, "goal_selection_strategy": cfg.her.strategy},
    }
    return library.DQN(
        "MultiInputPolicy" if her else "MlpPolicy",
        target_update_interval=policy.learn.target_period,
        exploration_initial_eps=first_epsilon,
        exploration_final_eps=last_epsilon,
        exploration_fraction=decay_steps / cfg.run.env_steps,
        **(her or {}),
        **replay_settings(library, cfg),
    )


def sac(library, cfg):
    return library.SAC("MlpPolicy", tau=cfg.policy.learn.target_tau, **replay_settings(library, cfg))


def optimizer_steps(model):
    """Reading JAX's count also waits for the work that it still has queued."""
    if hasattr(model.policy, "qf_state"):
        return int(model.policy.qf_state.step)
    optimizer = getattr(model, "critic", model.policy).optimizer
    return int(next(iter(optimizer.state.values()))["step"])


def main():
    library, cfg = import_module(sys.argv[1]), load_config(*sys.argv[2:])
    torch.set_num_threads(1)
    model = {"ppo": ppo, "dqn": dqn, "sac": sac}[cfg.policy.type](library, cfg)
    start = perf_counter()
    model.learn(cfg.run.env_steps)
    counts = {"env_steps": model.num_timesteps, "updates": optimizer_steps(model)}
    seconds = perf_counter() - start
    eval_return, _ = evaluate_policy(model, vector_env(cfg, cfg.eval.num_envs), cfg.eval.episodes, warn=False)
    print(json.dumps({**counts, "eval_return": float(eval_return), "train_seconds": seconds}))


if __name__ == "__main__":
    main()
