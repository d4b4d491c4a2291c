"""A run that was stopped and resumed ends as one that never stopped, bit for bit."""

import random
import shutil
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

import middleware as m
import treadle
from engine import Context, ReplayBuffer, Role, TreadleError, checkpoint, make_envs, replace_columns, stage, task
from engine.compiler.native.building import missing_compiler
from policies import DQNPolicy
from policies.execution import compiled as compiling
from tests.resume.stopping import assert_stops_change_nothing, ctrl_c_in, resume, small, train_with_stops
from treadle.config.presets import presets
from treadle.training import use_recipe


@pytest.mark.parametrize("preset", presets())
def test_every_preset(preset):
    assert_stops_change_nothing(preset, *small(preset))


@pytest.mark.parametrize(
    "settings",
    [
        "dqn-her-bitflip policy.nstep=3 replay.prioritized=true reward_model.type=rnd",
        "td7 env.kwargs.max_episode_steps=15 policy.assessment.short_updates=8 policy.assessment.episodes=3",
        "dqn policy.collect.episodes=1 policy.collect.steps_per_env=4",
        "ppo env.id=Pendulum-v1 env.kwargs.max_episode_steps=30 env.frame_stack=3 policy.learn.kl_target=1e-4",
        "ppo env.id=Taxi-v4 policy.model.memory=gru policy.model.memory_size=8 policy.normalize.rewards=true",
        "impala policy.normalize.observations=true policy.model.memory=lstm policy.model.memory_size=8",
    ],
)
def test_other_state(settings):
    preset, *own = settings.split()
    assert_stops_change_nothing(preset, *small(preset), *own)


@pytest.mark.skipif(missing_compiler() is not None, reason="needs a C++ compiler")
@pytest.mark.parametrize("preset", [pytest.param("ppo-cartpole", marks=pytest.mark.learning), "dqn"])
def test_the_compiled_path(preset, monkeypatch):
    """PPO's batches are not of the configured size, so they are compiled only once they have proved steady."""
    compiled, compile_function = [], compiling.native_program
    monkeypatch.setattr(
        compiling, "native_program", lambda *a: compiled.append(a[0].func.__name__) or compile_function(*a)
    )
    monkeypatch.setattr("policies.execution.updater.STEADY_UPDATES", 5)
    monkeypatch.setattr("policies.execution.compile_plan.WORTHWHILE_UPDATES", 1)
    own = ["policy.learn.batch_size=256"] * (preset != "dqn")
    assert_stops_change_nothing(preset, *small(preset), "run.compile=auto", *own, stops=(2, 7))
    assert compiled.count("_update") == 3  # the straight run, and each leg but the first


@pytest.mark.parametrize(
    "settings",
    [
        "ppo run.collectors=2 run.env_steps=600",
        "apex-dqn run.collectors=2 run.lockstep=true run.env_steps=600",
        "lin-ts run.collectors=2",
        "dqn run.learners=2 replay.prioritized=true",
    ],
)
def test_roles_in_lockstep(settings, workers, monkeypatch):
    monkeypatch.setattr("engine.distributed.driver._SILENCE_WHEN_STOPPING", 60)  # a busy machine can seem silent
    preset, *own = settings.split()
    assert_stops_change_nothing(preset, *small(preset), *own, stops=(3, 6))


@pytest.mark.parametrize("preset", ["dqn", "a3c"])
def test_asynchronous_roles_go_on_with_all_their_state(preset, workers, monkeypatch):
    monkeypatch.setattr("engine.distributed.driver._SILENCE_WHEN_STOPPING", 60)
    roles = ("run.collectors=2", "run.evaluators=1", "run.env_steps=800", "run.keep_checkpoints=null")
    result = train_with_stops((12,), preset, *small(preset), *roles)
    stop, end = map(checkpoint.load, sorted(Path("stopped/checkpoints").glob("iteration-*")))
    assert (stop["counters"]["env_step"], result.env_steps) == (12 * 26, 31 * 26)
    assert len(stop["crew"]["rollouts"]) == 2 * 2  # those that were under way
    seeds = [state["crew"]["workers"]["collector-1"]["parts"]["envs"]["seed"] for state in (stop, end)]
    assert seeds[0] == seeds[1]  # so its environments were not reset
    if preset == "dqn":
        rings = end["parts"]["replay"]["rings"]
        assert rings["pushed"].sum() == result.env_steps
        ends = np.asarray(end["parts"]["replay"]["columns"]["terminated"]).sum()
        assert rings["episodes"] <= ends + 4  # none was cut, but for the four under way
    assert treadle.load("stopped", best=True).policy.env_step <= result.env_steps


def test_ctrl_c_waits_for_a_slow_rollout(workers):
    def slow_once():
        env = gym.make("CartPole-v1")
        env.step = lambda action, step=env.step: time.sleep(0.12 * Path("slow").exists()) or step(action)
        return env

    settings = ("ppo", *small("ppo"), "run.collectors=1", "run.env_steps=52")
    Path("slow").touch()
    with ctrl_c_in(1):
        treadle.train(*settings, env=slow_once, out="stopped", progress=False)
    Path("slow").unlink()
    assert resume("stopped").weights_sha256 == treadle.train(*settings, progress=False).weights_sha256


class Doubling:
    """A user's stage with state of its own."""

    scale = 1.0

    def __call__(self, ctx):
        self.scale = self.scale * 2 % 7
        ctx.scale = self.scale

    def state_dict(self):
        return {"scale": self.scale}

    def load_state_dict(self, state):
        self.scale = state["scale"]


@stage(roles=[Role.LEARNER], reads=["train_data"], writes=["train_data"])
def jitter():
    rng = task.rng("jitter")

    def add_noise(ctx):
        ctx.keep("drift")
        ctx.drift += ctx.scale * (rng.random() + random.random() + np.random.rand() + torch.rand(()).item())
        if (batch := ctx.train_data) is not None:
            ctx.train_data = replace_columns(batch, obs=batch.obs + ctx.drift / 100)

    return add_noise


def script():
    cfg = treadle.load_config("dqn", *small("dqn"))
    with task.start(cfg, Context(drift=0.0)):
        envs, buffer_ = make_envs(cfg), ReplayBuffer(cfg.replay.size)
        policy = DQNPolicy(envs.observation_space, envs.action_space, cfg.policy)
        task.use(m.StepCollector(cfg, policy, envs)).use(m.nstep_reward_enhancer(cfg)).use(m.data_pusher(cfg, buffer_))
        task.use(Doubling()).use(m.replay_sampler(cfg, buffer_)).use(jitter()).use(m.trainer(cfg, policy))
        task.run(max_step=10)
        return task.ctx.total_step, task.ctx.drift, checkpoint.weights_sha256(policy.get_weights())


def test_a_script_with_its_own_stages_fields_and_random_numbers():
    with ctrl_c_in(6):
        treadle.run(script, out="stopped")
    assert treadle.run(script, resume="stopped") == script()


def test_a_run_is_extended_as_if_it_had_been_that_long():
    settings = ("dqn", *small("dqn"))
    short = treadle.train(*settings, "run.env_steps=200", progress=False)
    extended = resume(short.run_dir, "run.env_steps=420")
    assert extended.weights_sha256 == treadle.train(*settings, progress=False).weights_sha256 != short.weights_sha256
    again = resume(short.run_dir)  # it has finished, so there is nothing to do
    assert (again.weights_sha256, again.env_steps) == (extended.weights_sha256, extended.env_steps)
    assert again.eval_return == extended.eval_return


def test_a_new_setting_wins_over_a_coefficient_that_had_adapted():
    first = treadle.train("ppo", *small("ppo"), "run.env_steps=78", "policy.learn.kl_target=1", progress=False)

    def saved_weight():
        return checkpoint.load(checkpoint.latest(Path(first.run_dir)))["parts"]["policy"]["coefficients"]["kl_weight"][
            0
        ]

    assert saved_weight() == pytest.approx(0.2 / 2**3)
    resume(first.run_dir, "run.env_steps=104", "policy.learn.kl_weight=50")
    assert saved_weight() == 25


def test_a_schedule_in_shares_stretches_with_the_run():
    short = treadle.train("ppo-cartpole", *small("ppo-cartpole"), "run.env_steps=208", progress=False)
    resume(short.run_dir, "run.env_steps=416", "run.checkpoint_every=104")
    state = checkpoint.load(Path(short.run_dir, "checkpoints", "iteration-0000000012"))
    assert state["parts"]["metrics_logger"]["values"]["train/learning_rate"][-1] == pytest.approx(
        1e-3 * (1 - 312 / 416)
    )


def test_an_earlier_checkpoint_can_be_gone_back_to_and_the_later_ones_are_kept(said):
    first = treadle.train("dqn", *small("dqn"), "run.checkpoint_every=100", out="run", progress=False)
    earliest, *later = sorted(Path("run/checkpoints").glob("iteration-*"))
    shutil.copytree("run", "copy")
    assert resume(Path("copy/checkpoints", earliest.name)).weights_sha256 == first.weights_sha256
    slower = resume(earliest, "policy.learn.learning_rate=1e-6")
    assert slower.weights_sha256 != first.weights_sha256
    kept = treadle.load(later[-1].with_name(f"set-aside-1-{later[-1].name}"))
    assert checkpoint.weights_sha256(kept.policy.get_weights()) == first.weights_sha256
    assert any(said("set-aside-1-"))
    assert len(list(Path("run/checkpoints").glob("set-aside-1-best-*"))) == 1  # it was of the other branch


def test_a_scripts_run_is_not_resumed_without_its_stages():
    def shaped():
        cfg = treadle.load_config("pg", *small("pg"))
        with task.start(cfg, out="run"):
            use_recipe(cfg, progress=False)
            task.use(lambda ctx: None).run(max_step=1)

    shaped()
    with pytest.raises(TreadleError, match="stages of its own.*treadle run SCRIPT"):
        resume("run")
