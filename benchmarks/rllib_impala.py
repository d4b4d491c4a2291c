"""Runs an IMPALA workload on RLlib, and prints the fields of `treadle train --json` that the benchmark reads.

It runs in an environment without Treadle, so its argument is the resolved config as JSON.
"""

import json
import logging
import sys
from time import perf_counter

import ray
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig


def network(policy):
    return DefaultModelConfig(
        fcnet_hiddens=policy["model"]["hidden_sizes"],
        fcnet_activation=policy["model"]["activation"],
        vf_share_layers=False,
    )


def algorithm(cfg):
    policy, learn = cfg["policy"], cfg["policy"]["learn"]
    return (
        IMPALAConfig()
        .environment(cfg["env"]["id"])
        .env_runners(
            num_env_runners=cfg["run"]["collectors"],
            num_envs_per_env_runner=cfg["env"]["num_envs"],
            rollout_fragment_length=policy["collect"]["steps_per_env"],
        )
        .learners(num_learners=0)  # it learns in this process, as Treadle does
        .training(
            train_batch_size_per_learner=learn["batch_size"],
            lr=learn["learning_rate"],
            gamma=policy["discount_factor"],
            grad_clip=learn["grad_clip"],
            entropy_coeff=learn["entropy_weight"],
            vf_loss_coeff=learn["value_weight"],
        )
        .rl_module(model_config=network(policy))
        .reporting(min_time_s_per_iteration=1)
        .debugging(seed=cfg["seed"], log_level="ERROR")
        .build_algo()
    )


def trained_steps(result):
    return result.get("learners", {}).get("__all_modules__", {}).get("num_env_steps_trained_lifetime", 0)


def main():
    cfg = json.loads(sys.argv[1])
    ray.init("local", num_cpus=cfg["run"]["collectors"] + 1, include_dashboard=False, logging_level=logging.ERROR)
    impala = algorithm(cfg)
    while not (first := trained_steps(result := impala.train())):  # the clock starts once it is learning
        pass
    start, steps = perf_counter(), first
    while steps < cfg["run"]["env_steps"]:
        steps = trained_steps(result := impala.train()) or steps
    figures = {
        "env_steps": steps - first,
        "train_seconds": perf_counter() - start,
        "collect_return": result["env_runners"]["episode_return_mean"],
        "sampled_steps": result["env_runners"]["num_env_steps_sampled_lifetime"],
        "version": ray.__version__,
    }
    impala.stop()
    ray.shutdown()
    print(json.dumps(figures, default=float))


if __name__ == "__main__":
    main()
