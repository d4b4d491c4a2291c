from functools import partial

from engine import make_envs, task
from middleware import StepCollector, interaction_evaluator, postprocessor, termination_checker
from policies import build_policy
from tests.learning.checks import check
from tests.learning.tasks import Delay
from treadle import load_config


def reward_weighted_loss(policy, batch):
    return -(policy.distribution(batch.obs).log_prob(batch.action) * (batch.reward - 0.25)).mean()


LossOnlyPolicy = build_policy("LossOnlyPolicy", loss_fn=reward_weighted_loss)


def return_of_the_applying_copy(seed, final_rate=3e-3):
    cfg = load_config(
        "pg",
        "run.compile=false",
        "env.num_envs=8",
        "eval.every=null",
        "eval.episodes=100",
        "policy.collect.steps_per_env=8",
        f"policy.learn.learning_rate=[[0, 3e-3], [1, {final_rate}]]",
        seed=seed,
        env=partial(Delay, 1),
        policy=LossOnlyPolicy,
    )
    with task.start(cfg) as running:
        envs = make_envs(cfg)
        worker, learner = (LossOnlyPolicy(envs.observation_space, envs.action_space, cfg.policy) for _ in range(2))

        def hand_over_gradients(ctx):
            gradients, _ = worker.compute_gradients(ctx.train_data)
            learner.advance(ctx.env_step)
            learner.apply_gradients(gradients)
            worker.set_weights(learner.get_weights())

        task.use(StepCollector(cfg, worker, envs))
        task.use(postprocessor(cfg, worker))
        task.use(hand_over_gradients)
        task.use(interaction_evaluator(cfg, learner, make_envs(cfg, evaluation=True)))
        task.use(termination_checker(max_env_step=5_000))
        task.run()
    return running.ctx.eval_value


def test_a_loss_alone_learns_with_gradients_from_another_copy():
    measure = return_of_the_applying_copy
    check(measure, lambda value: value >= 0.95, ablation=partial(measure, final_rate=0))
