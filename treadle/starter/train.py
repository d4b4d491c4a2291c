"""A PPO pipeline to edit. Run it with `python train.py [key=value ...]`, or `treadle run train.py --collectors 2`."""

import sys
from pathlib import Path
from typing import Any

from engine import Context, Role, make_envs, replace_columns, stage, task
from middleware import (
    ContextExchanger,
    ModelExchanger,
    StepCollector,
    interaction_evaluator,
    metrics_logger,
    normalizer_updater,
    postprocessor,
    progress_bar,
    termination_checker,
    trainer,
)
from policies import PPOPolicy
from treadle import load_config


@stage(roles=[Role.LEARNER], reads=["trajectories"], writes=["trajectories"])
def scale_rewards(factor: float) -> Any:
    """A stage of your own: change it, or take it out."""

    def scale(ctx: Context) -> None:
        if ctx.trajectories is not None:
            ctx.trajectories = replace_columns(ctx.trajectories, reward=factor * ctx.trajectories.reward)

    return scale


def main() -> None:
    cfg = load_config(Path(__file__).with_name("config.yaml"), *sys.argv[1:])
    with task.start(cfg):
        envs, eval_envs = make_envs(cfg), make_envs(cfg, evaluation=True)
        policy = PPOPolicy(envs.observation_space, envs.action_space, cfg.policy)
        task.use(ModelExchanger(policy))
        task.use(StepCollector(cfg, policy, envs))
        task.use(ContextExchanger())
        task.use(scale_rewards(0.1))
        if policy.normalizer is not None:
            task.use(normalizer_updater(policy))
        task.use(postprocessor(cfg, policy))
        task.use(trainer(cfg, policy))
        task.use(interaction_evaluator(cfg, policy, eval_envs))
        task.use(metrics_logger(cfg))
        task.use(progress_bar(cfg))
        task.use(termination_checker(max_env_step=cfg.run.env_steps))
        task.run()
        if task.has_role(Role.LEARNER):
            print(f"The run is in {task.run_dir}")


if __name__ == "__main__":
    main()
