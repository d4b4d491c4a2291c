"""Runs a PPO or SAC workload on RLtools, and prints the fields of `treadle train --json` that are compared.

It runs in an environment without Treadle, so its argument is the resolved config as JSON. For `env.type=tensor`,
RLtools steps its own Pendulum, which is C++. It needs a BLAS, such as Debian's libopenblas-dev.
"""

import json
import sys
from importlib.metadata import version
from pathlib import Path
from tempfile import gettempdir
from time import perf_counter

import gymnasium as gym
import numpy as np
import rltools

HEADER = """
#include <rl_tools/rl/environments/pendulum/operations_cpu.h>
template <typename Number, typename Index>
using ENVIRONMENT_FACTORY =
    rl_tools::rl::environments::Pendulum<rl_tools::rl::environments::pendulum::Specification<Number, Index>>;
"""


def pendulum():
    """RLtools acts between -1 and 1."""
    return gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), np.float32(-1), np.float32(1))


def own_pendulum():
    (folder := Path(gettempdir(), "pendulum")).mkdir(exist_ok=True)
    (folder / "environment.h").write_text(HEADER)
    return {"path": str(folder), "action_dim": 1}


def shared_settings(cfg):
    policy = cfg["policy"]
    (width,), layers = set(policy["model"]["hidden_sizes"]), len(policy["model"]["hidden_sizes"]) + 1
    network = {"HIDDEN_DIM": width, "NUM_LAYERS": layers, "ACTIVATION_FUNCTION": policy["model"]["activation"].upper()}
    return {
        **{f"{role}_{name}": value for role in ("ACTOR", "CRITIC") for name, value in network.items()},
        "GAMMA": policy["discount_factor"],
        "OPTIMIZER_ALPHA": policy["learn"]["learning_rate"],
        "N_ENVIRONMENTS": cfg["env"]["num_envs"],
        "EPISODE_STEP_LIMIT": 200,
        "enable_evaluation": False,
    }


def ppo(env, cfg):
    """The compiled module, and the steps and updates of so many turns of its loop."""
    policy, learn = cfg["policy"], cfg["policy"]["learn"]
    rows = cfg["env"]["num_envs"] * policy["collect"]["steps_per_env"]
    module = rltools.PPO(
        env,
        TOTAL_STEP_LIMIT=cfg["run"]["env_steps"],
        ON_POLICY_RUNNER_STEPS_PER_ENV=policy["collect"]["steps_per_env"],
        BATCH_SIZE=learn["batch_size"],
        N_EPOCHS=learn["epochs"],
        LAMBDA=policy["gae_lambda"],
        EPSILON_CLIP=learn["clip_range"],
        ACTION_ENTROPY_COEFFICIENT=learn["entropy_weight"],
        INITIAL_ACTION_STD=policy["model"]["initial_std"],
        NORMALIZE_OBSERVATIONS=policy["normalize"]["observations"],
        **shared_settings(cfg),
    )
    return module, lambda turns: (turns * rows, turns * learn["epochs"] * rows // learn["batch_size"])


def sac(env, cfg):
    learn = cfg["policy"]["learn"]
    module = rltools.SAC(
        env,
        STEP_LIMIT=cfg["run"]["env_steps"],
        ACTOR_BATCH_SIZE=learn["batch_size"],
        CRITIC_BATCH_SIZE=learn["batch_size"],
        N_WARMUP_STEPS=learn["warmup_steps"],
        CRITIC_POLYAK=1 - learn["target_tau"],
        **shared_settings(cfg),
    )
    return module, lambda turns: (turns, turns - learn["warmup_steps"])


def episode_return(state, seed):
    env, total, ended = pendulum(), 0.0, False
    obs, _ = env.reset(seed=seed)
    while not ended:
        obs, reward, _, ended, _ = env.step(np.float32(state.action(obs)[:1]).clip(-1, 1))
        total += reward
    return total


def main():
    cfg = json.loads(sys.argv[1])
    env = own_pendulum() if cfg["env"]["type"] == "tensor" else pendulum
    module, work_of = {"ppo": ppo, "sac": sac}[cfg["policy"]["type"]](env, cfg)
    state, turns, start = module.State(cfg["seed"]), 0, perf_counter()
    while not state.step():
        turns += 1
    figures = {"train_seconds": perf_counter() - start, "version": version("rltools")}
    figures["env_steps"], figures["updates"] = work_of(turns)
    figures["eval_return"] = np.mean([episode_return(state, seed) for seed in range(cfg["eval"]["episodes"])])
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
