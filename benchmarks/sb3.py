"""Runs a workload on Stable-Baselines3 and prints the same JSON as `treadle train --json`.

    python benchmarks/sb3.py benchmarks/workloads/ppo-cartpole.yaml seed=1

Every setting is read from the workload's file, so the two sides cannot drift apart.
"""

import json
import sys
from functools import partial
from time import perf_counter

import gymnasium as gym
import torch
from stable_baselines3 import DQN, PPO, HerReplayBuffer
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv

from treadle import load_config
from treadle.envs import BitFlip


def vector_env(cfg, count):
    make = partial(BitFlip if cfg.env.id == "treadle.envs:BitFlip" else partial(gym.make, cfg.env.id), **cfg.env.kwargs)
    return DummyVecEnv([make] * count)


def shared_settings(cfg):
    policy = cfg.policy
    activation = {"tanh": torch.nn.Tanh, "relu": torch.nn.ReLU}[policy.model.activation]
    return {
        "env": vector_env(cfg, cfg.env.num_envs),
        "gamma": policy.discount_factor,
        "batch_size": policy.learn.batch_size,
        "learning_rate": policy.learn.learning_rate,
        "max_grad_norm": policy.learn.grad_clip,
        "policy_kwargs": {"net_arch": policy.model.hidden_sizes, "activation_fn": activation},
        "seed": cfg.seed,
        "device": "cpu",
    }


def ppo(cfg):
    policy = cfg.policy
    return PPO(
        "MlpPolicy",
        n_steps=policy.collect.steps_per_env,
        n_epochs=policy.learn.epochs,
        gae_lambda=policy.gae_lambda,
        clip_range=policy.learn.clip_range,
        **shared_settings(cfg),
    )


def dqn(cfg):
    policy = cfg.policy
    (_, first_epsilon), (decay_steps, last_epsilon) = policy.explore.epsilon
    her = cfg.her and {
        "replay_buffer_class": HerReplayBuffer,
        "replay_buffer_kwargs": {"n_sampled_goal": cfg.her.copies, "goal_selection_strategy": cfg.her.strategy},
    }
    return DQN(
        "MultiInputPolicy" if her else "MlpPolicy",
        buffer_size=cfg.replay.size,
        learning_starts=policy.learn.warmup_steps,
        train_freq=policy.collect.steps_per_env,
        gradient_steps=round(policy.collect.steps_per_env * policy.learn.updates_per_step),
        target_update_interval=policy.learn.target_period,
        exploration_initial_eps=first_epsilon,
        exploration_final_eps=last_epsilon,
        exploration_fraction=decay_steps / cfg.run.env_steps,
        **(her or {}),
        **shared_settings(cfg),
    )


def main():
    cfg = load_config(*sys.argv[1:])
    torch.set_num_threads(1)
    model = {"ppo": ppo, "dqn": dqn}[cfg.policy.type](cfg)
    start = perf_counter()
    model.learn(cfg.run.env_steps)
    seconds = perf_counter() - start
    optimizer_state = next(iter(model.policy.optimizer.state.values()))
    eval_return, _ = evaluate_policy(model, vector_env(cfg, cfg.eval.num_envs), cfg.eval.episodes, warn=False)
    counts = {"env_steps": model.num_timesteps, "updates": int(optimizer_state["step"])}
    print(json.dumps({**counts, "eval_return": float(eval_return), "train_seconds": seconds}))


if __name__ == "__main__":
    main()
