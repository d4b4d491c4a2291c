"""Two stages of your own in a PPO pipeline. Run: python examples/custom_middleware.py"""

from time import perf_counter

from engine import Role, make_envs, replace_columns, stage, task
from middleware import (
    StepCollector,
    interaction_evaluator,
    metrics_logger,
    postprocessor,
    progress_bar,
    termination_checker,
    trainer,
)
from policies import PPOPolicy
from treadle import load_config


@stage(roles=[Role.LEARNER], reads=["trajectories"], writes=["trajectories"])
def scale_rewards(factor):
    def scale(ctx):
        ctx.trajectories = replace_columns(ctx.trajectories, reward=factor * ctx.trajectories.reward)

    return scale


@stage(roles=[Role.LEARNER])
class Stopwatch:
    """Times the stages after it. It has a state_dict, so its total goes into each checkpoint."""

    def __init__(self):
        self.seconds = 0.0

    def __call__(self, ctx):
        start = perf_counter()
        yield  # the later stages run here
        self.seconds += perf_counter() - start
        ctx.log("stopwatch/seconds", self.seconds)

    def state_dict(self):
        return {"seconds": self.seconds}

    def load_state_dict(self, state):
        self.seconds = state["seconds"]


def main():
    cfg = load_config("ppo-cartpole", "run.env_steps=20_000")
    with task.start(cfg):
        envs, eval_envs = make_envs(cfg), make_envs(cfg, evaluation=True)
        policy = PPOPolicy(envs.observation_space, envs.action_space, cfg.policy)
        task.use(StepCollector(cfg, policy, envs))
        task.use(Stopwatch())
        task.use(scale_rewards(0.1))
        task.use(postprocessor(cfg, policy))
        task.use(trainer(cfg, policy))
        task.use(interaction_evaluator(cfg, policy, eval_envs))
        task.use(metrics_logger(cfg))
        task.use(progress_bar(cfg))
        task.use(termination_checker(max_env_step=cfg.run.env_steps))
        task.run()
        print(f"Final return {task.ctx.eval_value:.2f}, saved in {task.run_dir}")


if __name__ == "__main__":
    main()
