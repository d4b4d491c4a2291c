"""Runs a PPO workload on RLlib in one process, and prints the fields of `treadle train --json` that are compared.

It runs in an environment without Treadle, so its argument is the resolved config as JSON.
"""

import json
import logging
import sys
from time import perf_counter

import ray
import torch
from ray.rllib.algorithms.ppo import PPOConfig
from rllib_impala import network


def algorithm(cfg):
    policy, learn, envs = cfg["policy"], cfg["policy"]["learn"], cfg["env"]["num_envs"]
    return (
        PPOConfig()
        .environment(cfg["env"]["id"])
        .env_runners(num_env_runners=0, num_envs_per_env_runner=envs)
        .learners(num_learners=0)
        .training(
            train_batch_size_per_learner=envs * policy["collect"]["steps_per_env"],
            minibatch_size=learn["batch_size"],
            num_epochs=learn["epochs"],
            lr=learn["learning_rate"],
            gamma=policy["discount_factor"],
            lambda_=policy["gae_lambda"],
            clip_param=learn["clip_range"],
            grad_clip=learn["grad_clip"],
            vf_loss_coeff=learn["value_weight"],
            vf_clip_param=float("inf"),
            use_kl_loss=False,
        )
        .rl_module(model_config=network(policy))
        .debugging(seed=cfg["seed"], log_level="ERROR")
        .build_algo()
    )


def main():
    cfg = json.loads(sys.argv[1])
    torch.set_num_threads(1)
    ray.init("local", num_cpus=1, include_dashboard=False, logging_level=logging.ERROR)
    ppo, steps, start = algorithm(cfg), 0, perf_counter()
    while steps < cfg["run"]["env_steps"]:
        sampled = ppo.train()["env_runners"]
        steps = sampled["num_env_steps_sampled_lifetime"]
    seconds = perf_counter() - start
    moments = next(iter(ppo.learner_group._learner.get_optimizer().state.values()))
    figures = {"env_steps": int(steps), "updates": int(moments["step"]), "train_seconds": seconds}
    ppo.stop()
    ray.shutdown()
    print(json.dumps({**figures, "eval_return": float(sampled["episode_return_mean"]), "version": ray.__version__}))


if __name__ == "__main__":
    main()
