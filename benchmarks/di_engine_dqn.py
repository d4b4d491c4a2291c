"""Runs a DQN workload on DI-engine, and prints the fields of `treadle train --json` that are compared.

It runs in an environment without Treadle, so its argument is the resolved config as JSON.
"""

import json
import sys
from statistics import fmean
from time import perf_counter

import ding
import gym
import torch
from ding.config import compile_config
from ding.data import DequeBuffer
from ding.envs import BaseEnvManagerV2, DingEnvWrapper
from ding.framework import OnlineRLContext, middleware, task
from ding.model import DQN
from ding.policy import DQNPolicy
from ding.utils import set_pkg_seed
from easydict import EasyDict


def settings(cfg):
    policy, learn = cfg.policy, cfg.policy.learn
    (_, first_epsilon), (decay_steps, last_epsilon) = policy.explore.epsilon
    burst = round(policy.collect.steps_per_env * learn.updates_per_step)
    learning = {"update_per_collect": burst, "target_update_freq": burst}
    own = {
        "discount_factor": policy.discount_factor,
        "learn": {"batch_size": learn.batch_size, "learning_rate": learn.learning_rate, **learning},
        "collect": {"n_sample": policy.collect.steps_per_env},
        "other": {"eps": {"type": "linear", "start": first_epsilon, "end": last_epsilon, "decay": decay_steps}},
    }
    env = {"collector_env_num": 1, "evaluator_env_num": 1, "n_evaluator_episode": 1, "stop_value": float("inf")}
    main_config = EasyDict(exp_name="di-engine", env=env, policy=own)
    return compile_config(main_config, BaseEnvManagerV2, policy=DQNPolicy, seed=cfg.seed, save_cfg=False)


def greedy_return(model, env):
    obs, total, done = env.reset(), 0.0, False
    while not done:
        obs, reward, done, _ = env.step(int(model(torch.as_tensor(obs)[None])["logit"].argmax()))
        total += reward
    return total


def main():
    cfg = EasyDict(json.loads(sys.argv[1]))
    own, figures = settings(cfg), {}
    torch.set_num_threads(1)
    set_pkg_seed(cfg.seed)
    env = gym.make(cfg.env.id)
    first, second = cfg.policy.model.hidden_sizes
    model = DQN(env.observation_space.shape[0], int(env.action_space.n), [first], False, second)
    policy, buffer_ = DQNPolicy(own.policy, model=model), DequeBuffer(cfg.replay.size)
    with task.start(ctx=OnlineRLContext()):
        envs = BaseEnvManagerV2([lambda: DingEnvWrapper(gym.make(cfg.env.id))], own.env.manager)
        learner = middleware.OffPolicyLearner(own, policy.learn_mode, buffer_)
        task.use(middleware.eps_greedy_handler(own))
        task.use(middleware.StepCollector(own, policy.collect_mode, envs))
        task.use(middleware.data_pusher(own, buffer_))
        task.use(lambda ctx: learner(ctx) if ctx.env_step > cfg.policy.learn.warmup_steps else None)
        task.use(lambda ctx: figures.update(env_steps=ctx.env_step, updates=ctx.train_iter))
        task.use(middleware.termination_checker(max_env_step=cfg.run.env_steps))
        start = perf_counter()
        task.run()
        figures["train_seconds"] = perf_counter() - start
    figures["eval_return"] = fmean(greedy_return(model, env) for _ in range(cfg.eval.episodes))
    print(json.dumps({**figures, "version": ding.__version__}))


if __name__ == "__main__":
    main()
