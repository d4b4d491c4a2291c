"""The pipeline written out, to edit. `treadle train config.yaml` does not use this file.

Run it with `python train.py [key=value ...]`, or `treadle run train.py --collectors 2`. It adds its stages itself.
"""

import sys
from pathlib import Path

from engine import Role, make_envs, task
from middleware import (
    ContextExchanger,
    ModelExchanger,
    StepCollector,
    diagnostics_logger,
    interaction_evaluator,
    make_reward_model,
    metrics_logger,
    normalizer_updater,
    postprocessor,
    progress_bar,
    reward_estimator,
    termination_checker,
    trainer,
)
from policies import PPOPolicy
from treadle import load_config


def main() -> None:
    cfg = load_config(Path(__file__).with_name("config.yaml"), "stages=null", *sys.argv[1:])
    with task.start(cfg):
        envs, eval_envs = make_envs(cfg), make_envs(cfg, evaluation=True)
        policy = PPOPolicy(envs.observation_space, envs.action_space, cfg.policy)
        task.use(ModelExchanger(policy))
        task.use(StepCollector(cfg, policy, envs))
        task.use(ContextExchanger())
        if (reward_model := make_reward_model(cfg, envs, policy=policy)) is not None:
            task.use(reward_estimator(cfg, reward_model))
        if policy.normalizer is not None:
            task.use(normalizer_updater(policy))
        task.use(postprocessor(cfg, policy))
        task.use(trainer(cfg, policy))
        task.use(diagnostics_logger(cfg, policy))
        task.use(interaction_evaluator(cfg, policy, eval_envs))
        task.use(metrics_logger(cfg))
        task.use(progress_bar(cfg))
        task.use(termination_checker(max_env_step=cfg.run.env_steps))
        task.run()
        if task.has_role(Role.LEARNER):
            print(f"The run is in {task.run_dir}")


if __name__ == "__main__":
    main()
