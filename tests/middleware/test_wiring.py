"""Pipelines are written as strings of stage names, with a loop's stages in brackets."""

import pytest

import middleware as m
from engine import ReplayBuffer, Role, WiringError, make_envs, stage, task
from engine.runner.declaration import Void
from policies import DQNPolicy, PGPolicy, PPOPolicy
from tests.helpers import config
from treadle.envs import BitFlip


@stage(roles=[Role.LEARNER], reads=["train_data"], writes=["train_data"])
def declared():
    return lambda ctx: None


@stage(roles=[Role.LEARNER], reads=["trajectories"], writes=["trajectories"])
def late(ctx):
    pass


def build(text, preset="dqn", **others):
    cfg = config(preset, *["policy.nstep=3"] * (preset == "dqn"), "policy.collect.steps_per_env=8")
    envs, buffer_ = make_envs(cfg, env=lambda: BitFlip(3)), ReplayBuffer(100)
    policy_class = {"dqn": DQNPolicy, "ppo": PPOPolicy, "pg": PGPolicy}[preset]
    policy = policy_class(envs.observation_space, envs.action_space, cfg.policy)
    makers = {
        "weights": lambda: m.ModelExchanger(policy),
        "explore": lambda: m.exploration_schedule(epsilon=0.5),
        "steps": lambda: m.StepCollector(cfg, policy, envs),
        "episodes": lambda: m.EpisodeCollector(cfg, policy, envs),
        "exchange": m.ContextExchanger,
        "push": lambda: m.data_pusher(cfg, buffer_),
        "sample": lambda: m.replay_sampler(cfg, buffer_),
        "her": lambda: m.her_data_enhancer(cfg, buffer_, m.HerRewardModel(cfg, envs)),
        "reward": lambda: m.reward_estimator(cfg, m.RndRewardModel(cfg, envs.observation_space)),
        "nstep": lambda: m.nstep_reward_enhancer(cfg),
        "post": lambda: m.postprocessor(cfg, policy),
        "train": lambda: m.trainer(cfg, policy),
        "evaluate": lambda: m.interaction_evaluator(cfg, policy, make_envs(cfg, env=lambda: BitFlip(3))),
        "evaluate_on_same": lambda: m.interaction_evaluator(cfg, policy, envs),
        "raw_steps": lambda: m.StepCollector(cfg, policy, BitFlip(3)),
        "push_elsewhere": lambda: m.data_pusher(cfg, ReplayBuffer(100)),
        "by_priority": lambda: m.replay_sampler(config("dqn", "replay.prioritized=true"), buffer_),
        "late": lambda: late,
        "log": lambda: m.metrics_logger(cfg),
        "progress": lambda: m.progress_bar(cfg),
        "stop": lambda: m.termination_checker(max_env_step=16),
        "declared": declared,
        "undeclared": lambda: lambda ctx: None,
        **others,
    }
    before, _, rest = text.partition("[")
    inside, _, after = rest.partition("]")
    stages = [[makers[name]() for name in part.split()] for part in (before, inside, after)]
    for each in [*stages[0], *([m.update_loop(cfg, *stages[1])] if inside else []), *stages[2]]:
        task.use(each)


@pytest.mark.parametrize(
    ("preset", "text"),
    [
        ("dqn", "weights explore steps exchange push [her reward nstep train] stop"),
        ("dqn", "steps push her reward declared nstep train stop"),
        ("dqn", "steps nstep push [sample train] stop"),
        ("dqn", "steps undeclared nstep push sample train stop"),
        ("dqn", "episodes push [sample undeclared nstep train] stop"),
        ("ppo", "steps reward post declared train stop"),
        ("dqn", "steps push [by_priority train] by_priority train stop"),
        ("ppo", "steps late post train stop"),
        ("ppo", "episodes reward post train stop"),
        ("pg", "episodes reward post train stop"),
    ],
)
def test_sound_pipelines_train(preset, text):
    with task.start():
        build(text, preset)
        task.run()
        assert task.ctx.train_iter > 0


@pytest.mark.parametrize(
    ("preset", "text", "message"),
    [
        ("dqn", "push", r"data_pusher reads ctx.trajectories, which no earlier.*StepCollector"),
        ("dqn", "steps push train", r"trainer reads ctx.train_data.*replay_sampler"),
        ("dqn", "steps [sample nstep train]", "replay_sampler draws ctx.train_data from a replay that nothing fills"),
        ("dqn", "steps push [sample declared train]", "trainer gets windows.*ctx.train_data.*nstep_reward_enhancer"),
        ("dqn", "steps push [sample nstep reward train]", "reward_estimator.*ctx.train_data.*before nstep_reward"),
        ("dqn", "steps nstep push [sample reward train]", "reward_estimator.*Move nstep_reward_enhancer"),
        ("dqn", "steps nstep push [her train]", "her_data_enhancer cannot relabel.*Move nstep_reward_enhancer from"),
        ("dqn", "steps push [sample nstep her train]", "her_data_enhancer.*nstep_reward_enhancer"),
        ("dqn", "steps push [sample her nstep train]", "her_data_enhancer.*replay_sampler"),
        ("dqn", "steps nstep push [sample nstep train]", "would fold ctx.train_data again"),
        ("dqn", "steps push nstep [sample train]", "folds ctx.trajectories after data_pusher has stored it"),
        ("dqn", "steps reward push [sample nstep train]", "data_pusher would store.*after the sampler"),
        ("dqn", "steps push reward [sample nstep train]", "without the rewards of reward_estimator"),
        ("dqn", "steps post train", "trainer.*policy.nstep"),
        ("dqn", "steps push reward sample undeclared nstep train", "without the rewards of reward_estimator"),
        ("dqn", "steps push sample nstep [train]", "update_loop clears ctx.train_data.*Move the sampler"),
        ("dqn", "steps push [sample nstep] train", "only the last ctx.train_data.*Move it into the loop"),
        ("dqn", "steps [push sample nstep train]", "update_loop would repeat data_pusher"),
        ("dqn", "[steps push sample nstep train]", "update_loop would repeat StepCollector"),
        ("dqn", "steps push_elsewhere [sample nstep train]", "nothing fills. Give a data_pusher the same buffer"),
        ("dqn", "steps push by_priority train by_priority train", "still waits to write back its priorities"),
        ("dqn", "steps episodes push", "EpisodeCollector collects before anything has read ctx.trajectories"),
        ("dqn", "steps evaluate_on_same", "same environments as StepCollector"),
        ("dqn", "raw_steps", r"Give it make_envs\(cfg, env="),
        ("ppo", "steps post late train", "never sees what late puts in ctx.trajectories"),
        ("dqn", "steps explore", "exploration_schedule.*before StepCollector"),
        ("dqn", "stop", "termination_checker.*Add a collector"),
        ("ppo", "steps train", r"trainer reads ctx.train_data.*postprocessor"),
        ("ppo", "steps post reward train", "reward_estimator.*before postprocessor"),
        ("ppo", "steps post train reward", "reward_estimator.*before postprocessor"),
        ("ppo", "steps push sample train", "from replay, but PPOPolicy trains on fresh"),
        ("pg", "steps post train", "PGPolicy needs whole episodes. Use EpisodeCollector"),
    ],
)
def test_miswired_pipelines_stop_before_the_first_step(preset, text, message):
    with task.start():
        build(text, preset)
        with pytest.raises(WiringError, match=message):
            task.run(max_step=1)
        assert task.ctx.env_step == 0


def running_stages(text, role):
    with task.start():
        task.router.is_active = True
        task.add_role(role)
        build(text)
        task.check()
        return [slot.name for _, slot in task.pipeline.walk() if slot.active and "Exchanger" not in slot.name]


def test_each_stage_is_a_no_op_outside_its_roles():
    text = "weights explore steps exchange push [her reward nstep train] evaluate log progress stop"
    assert running_stages(text, Role.COLLECTOR) == ["exploration_schedule", "StepCollector"]
    assert running_stages(text, Role.EVALUATOR) == ["interaction_evaluator"]
    assert running_stages(text, Role.LEARNER) == [
        *("data_pusher", "update_loop", "her_data_enhancer", "reward_estimator", "nstep_reward_enhancer", "trainer"),
        *("metrics_logger", "progress_bar", "termination_checker"),
    ]


@pytest.mark.parametrize("name", ["episodes", "sample", "post"])
def test_the_remaining_stages_are_void_in_an_evaluator(name):
    with task.start():
        task.add_role(Role.EVALUATOR)
        build(name)
        assert isinstance(task.pipeline.slots[0].middleware, Void)


@pytest.mark.parametrize(
    ("text", "folder"),
    [
        ("weights steps nstep exchange push [sample train]", Role.COLLECTOR),
        ("weights steps exchange nstep push [sample train]", Role.LEARNER),
        ("weights steps exchange push [sample nstep train]", Role.LEARNER),
    ],
)
def test_exactly_one_role_folds(text, folder):
    assert [role for role in Role if "nstep_reward_enhancer" in running_stages(text, role)] == [folder]


@pytest.mark.parametrize("role", Role)
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("weights steps push", r"data_pusher runs as learner and reads ctx.trajectories.*ContextExchanger\(\)"),
        ("steps exchange push", r"StepCollector would never get the learner's weights.*ModelExchanger"),
        ("weights steps exchange push [sample train]", "trainer gets windows"),
    ],
)
def test_every_role_checks_the_whole_pipeline(role, text, message):
    with pytest.raises(WiringError, match=message):
        running_stages(text, role)


def test_one_role_with_no_other_process_is_refused_rather_than_left_waiting():
    with task.start():
        task.add_role(Role.LEARNER)
        build("weights steps exchange push")
        with pytest.raises(WiringError, match="nothing to exchange with"):
            task.run()
