"""Runs a PPO workload on Rejax, and prints the fields of `treadle train --json` that are compared.

It runs in an environment without Treadle, so its argument is the resolved config as JSON. The environment is
Gymnax's, which JAX compiles into the run.
"""

import json
import sys
from importlib.metadata import version
from time import perf_counter

import jax
from rejax import PPO


def algorithm(cfg):
    policy, learn, envs = cfg["policy"], cfg["policy"]["learn"], cfg["env"]["num_envs"]
    return PPO.create(
        env=cfg["env"]["id"],
        num_envs=envs,
        num_steps=policy["collect"]["steps_per_env"],
        num_minibatches=envs * policy["collect"]["steps_per_env"] // learn["batch_size"],
        num_epochs=learn["epochs"],
        total_timesteps=cfg["run"]["env_steps"],
        eval_freq=cfg["run"]["env_steps"],
        skip_initial_evaluation=True,
        gamma=policy["discount_factor"],
        gae_lambda=policy["gae_lambda"],
        learning_rate=learn["learning_rate"],
        clip_eps=learn["clip_range"],
        vf_coef=learn["value_weight"],
        ent_coef=learn["entropy_weight"],
        max_grad_norm=learn["grad_clip"],
        agent_kwargs={
            "activation": policy["model"]["activation"],
            "hidden_layer_sizes": policy["model"]["hidden_sizes"],
        },
    )


def main():
    cfg = json.loads(sys.argv[1])
    ppo, key = algorithm(cfg), jax.random.PRNGKey(cfg["seed"])
    train = jax.jit(ppo.replace(eval_callback=lambda *_: None).train).lower(key).compile()
    start = perf_counter()
    state, _ = jax.block_until_ready(train(key))
    figures = {"train_seconds": perf_counter() - start, "version": version("rejax")}
    figures |= {"env_steps": int(state.global_step), "updates": int(state.critic_ts.step)}
    _, returns = ppo.eval_callback(ppo, state, key)
    print(json.dumps({**figures, "eval_return": float(returns.mean())}))


if __name__ == "__main__":
    main()
