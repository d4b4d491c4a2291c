"""A user's stages and recipes, named in a config."""

import ast
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import pytest
import yaml

import treadle
from engine import ConfigError, Task, TreadleError
from tests.recordings import played, saved
from tests.resume.stopping import assert_stops_change_nothing, small
from tests.roles.parts import rows_of
from tests.treadle.assembly import parts
from treadle.assembly.pipeline import check_wiring, use_recipe
from treadle.experiments.comparing import compare
from treadle.experiments.search_space import search_space
from treadle.experiments.variants import variants_of
from treadle.inference.saved import evaluate_run

MINE = parts.__name__
SHORT = (
    "run.env_steps=160",
    "run.compile=false",
    "eval.episodes=1",
    "env.num_envs=2",
    "policy.collect.steps_per_env=20",
)
DQN = ("dqn", *SHORT, "policy.learn.warmup_steps=100", "policy.learn.updates_per_step=0.1")
PPO = ("ppo", *SHORT, "policy.learn.epochs=1")
JITTER = f"stages.jitter={{type: '{MINE}:jitter', before: trainer}}"
GAME = ("env.type=pettingzoo", "env.id=treadle.games.arms", "agents.mapping=separate", "env.kwargs.agents=2")


def placed(name, **place):
    return {"type": getattr(parts, name), **place}


def names(*settings, **overrides):
    """The stages, those in a loop indented."""
    cfg = treadle.load_config(*settings, **overrides)
    with Task().start(cfg) as task:
        use_recipe(cfg, progress=False)
        check_wiring(cfg, task)
    return [" " * depth + slot.name for depth, slot in task.pipeline.walk()]


def train(*settings, **overrides):
    return treadle.train(*settings, progress=False, **overrides)


def test_each_stage_goes_where_it_is_put():
    stages = {
        "e": placed("Counter", after="a"),
        "a": placed("Counter", after="replay_sampler"),
        "b": placed("Counter", after="replay_sampler"),
        "c": placed("Counter", before="update_loop"),
        "d": parts.Counter,
        "f": placed("Counter", after="interaction_evaluator"),
        "g": placed("Counter", before="progress_bar"),
    }
    assert names("dqn", "policy.nstep=1", stages=stages) == [
        *["ModelExchanger", "StepCollector", "ContextExchanger", "data_pusher", "c"],
        *["update_loop", " replay_sampler", " a", " e", " b", " trainer", "d"],
        *["interaction_evaluator", "f", "diagnostics_logger", "metrics_logger", "g", "termination_checker"],
    ]


def test_a_replaced_stage_is_never_built():
    """Or it would have taken the first random stream of its name."""
    own = train(*DQN, "stages.mine={type: replay_sampler, replace: replay_sampler}")
    assert own.weights_sha256 == train(*DQN).weights_sha256
    assert own.updates == 8


def test_a_stage_of_a_group_can_be_replaced_or_stand_beside():
    stages = {"own": {"type": "her", "replace": "her_data_enhancer"}, "a": placed("Counter", after="her_data_enhancer")}
    assert names("dqn-her-bitflip", stages=stages)[4:7] == ["update_loop", " own", " a"]


def test_its_settings_take_effect_and_null_takes_it_out():
    Path("run.yaml").write_text(f"extends: dqn\nstages:\n  jitter: {{type: '{MINE}:jitter', before: trainer}}\n")
    settings = ["stages.jitter=null", "stages.jitter.kwargs.scale=0", "stages.jitter.kwargs.scale=0.2"]
    without, idle, noisy = (train("run.yaml", *DQN[1:], each) for each in settings)
    assert train(*DQN).weights_sha256 == without.weights_sha256 == idle.weights_sha256 != noisy.weights_sha256
    recorded = yaml.safe_load((Path(noisy.run_dir) / "config.yaml").read_text())["stages"]["jitter"]
    assert (recorded["type"], recorded["before"], recorded["kwargs"]) == (f"{MINE}:jitter", "trainer", {"scale": 0.2})


def test_kwargs_arrive_as_the_types_that_the_signature_gives():
    own = {"type": f"{MINE}:Counter", "kwargs": {"step": 2.0, "shape": [3, 4], "loose": 1}}
    names("ppo", stages={"count": own})
    assert repr(parts.HANDED.pop()) == "(2, (3, 4), 'a', 1.0)"
    assert treadle.load_config("ppo", stages={"count": own}).stages.count.kwargs.mode == "a"


def test_overrides_move_a_stage_and_fill_in_a_bare_name():
    cfg = treadle.load_config("dqn", JITTER, "stages.jitter.after=replay_sampler")
    assert (cfg.stages.jitter.before, cfg.stages.jitter.after) == (None, "replay_sampler")
    cfg = treadle.load_config("dqn", JITTER, "stages.jitter.kwargs.scale=3", f"stages.jitter={MINE}:report")
    assert (cfg.stages.jitter.before, cfg.stages.jitter.kwargs) == ("trainer", {"name": "steps"})
    cfg = treadle.load_config("dqn", JITTER, "stages.jitter.kwargs.scale=3", f"stages.jitter={MINE}:jitter")
    assert cfg.stages.jitter.kwargs == {"scale": 3}
    cfg = treadle.load_config("dqn", f"recipe={MINE}:replaying", "recipe.kwargs.loops=2")
    assert cfg.recipe == {"type": f"{MINE}:replaying", "kwargs": {"loops": 2}}


def test_a_part_is_handed_what_it_names():
    cfg = treadle.load_config("dqn", stages={"all": parts.wants_all})
    with Task().start(cfg) as task:
        policy = use_recipe(cfg)
    handed, given = parts.HANDED.pop(), {}
    for _, slot in task.pipeline.walk():
        given[slot.name] = slot.middleware.__stage__.arguments
    assert (handed["cfg"], handed["policy"], handed["dataset"]) == (cfg, policy, None)
    assert handed["envs"] is given["StepCollector"]["envs"]
    assert handed["eval_envs"] is given["interaction_evaluator"]["envs"]
    assert handed["buffer_"] is given["data_pusher"]["buffer_"]
    assert (handed["observation_space"].shape, handed["action_space"].n) == ((4,), 2)


def test_a_stage_that_names_the_dataset_gets_data_source():
    source = saved(played(gym.make("CartPole-v1"), 3))
    result = train(*PPO, stages={"data": parts.wants_data}, data=source)
    assert rows_of(result.run_dir)[-1]["episodes"] == 3
    with pytest.raises(ConfigError, match="The stage or recipe that names `dataset` .* Set data.source"):
        train(*PPO, stages={"data": parts.wants_data})


class Tally:
    def __init__(self):
        self.calls = 0

    def __call__(self, ctx):
        self.calls += 1


def test_from_python_a_stage_may_be_a_callback_a_method_or_an_object():
    seen, tally, other = [], Tally(), Tally()
    stages = {"a": lambda ctx: seen.append(ctx.env_step), "b": tally, "c": other.__call__, "d": parts.Counter(step=3)}
    result = train(*PPO, stages={**stages, "e": {"type": parts.report, "kwargs": {"name": "own"}}})
    row = rows_of(result.run_dir)[-1]
    assert (seen, tally.calls, other.calls, row["count"], row["own"]) == ([40, 80, 120, 160], 4, 4, 7.5, 100)


def test_a_recipe_that_lists_the_usual_stages_trains_the_usual_weights():
    assert train(*PPO, f"recipe={MINE}:pipeline").weights_sha256 == train(*PPO).weights_sha256
    one_step = (*DQN, "policy.nstep=1")
    assert train(*one_step, recipe=parts.replaying).weights_sha256 == train(*one_step).weights_sha256


def test_groups_and_stages_are_placed_in_a_users_recipe():
    found = names("dqn-her-bitflip", "policy.nstep=1", JITTER, recipe=parts.replaying)
    assert found[4:8] == ["update_loop", " her_data_enhancer", " jitter", " trainer"]
    found = names("dqn", "policy.nstep=1", JITTER, "stages.jitter.before='trainer#2'", recipe=two_loops())
    assert found[4:11] == ["update_loop", " replay_sampler", " trainer", *found[4:6], " jitter", " trainer"]


def two_loops():
    return {"type": parts.replaying, "kwargs": {"loops": 2}}


def test_an_algorithm_names_its_recipe_and_its_stages():
    assert names("ppo", policy=parts.Counting)[3:6] == ["postprocessor", "count", "trainer"]


def test_with_several_agents_each_policy_gets_the_stage_and_the_recipe():
    stages = {"rows": placed("wants_replay", before="trainer"), "count": parts.Counter}
    parts.HANDED.clear()
    found = names("dqn", *GAME, "policy.nstep=1", stages=stages, recipe=parts.replaying)
    assert (found.count("  rows"), found.count("count"), found.count("StepCollector")) == (2, 1, 1)
    (first, its_replay), (second, other_replay), _ = parts.HANDED
    assert (first.seat.name, second.seat.name) == ("agent_0", "agent_1")
    assert its_replay is not other_replay


def test_they_resume_exactly():
    assert_stops_change_nothing("dqn", *small("dqn"), JITTER, f"stages.count={MINE}:Counter")
    for change in (
        "stages.jitter.kwargs.scale=1",
        "stages.jitter=null",
        f"stages.b={MINE}:report",
        "recipe=off-policy",
    ):
        with pytest.raises(ConfigError, match=f"{change.partition('=')[0]} .* once a run has begun"):
            train(change, resume="stopped")


def test_they_run_in_roles_also_as_objects(workers):
    @parts.stage(roles=["collector"])
    def mark(value: int):
        return lambda ctx: ctx.log("mark", value)

    stages = {"mark": {"type": mark, "after": "StepCollector", "kwargs": {"value": 7}}}
    result = train(*PPO, JITTER, "run.collectors=1", recipe=parts.pipeline, stages=stages)
    assert rows_of(result.run_dir)[-1]["mark"] == 7


def test_compare_and_sweep_vary_their_settings():
    variants = variants_of("dqn", [JITTER, "stages.jitter.kwargs.scale=0,0.05"], 1)
    assert [each.configs[0].stages.jitter.kwargs.scale for each in variants] == [0, 0.05]
    ranges = ["stages.jitter.kwargs.scale=0..1", "stages.count.kwargs.step=1..3"]
    space = search_space("dqn", [JITTER, f"stages.count={MINE}:Counter", *ranges])
    assert [each.whole for each in space.open.values()] == [False, True]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["dqn", JITTER, "stages.jitter.kwargs.scael=1"], "stages.jitter.kwargs.scael: .* Did you mean 'scale'"),
        (["dqn", JITTER, "stages.jitter.kwargs.scale=big"], r"stages.jitter.kwargs.scale: should be a valid number"),
        (["dqn", JITTER, "stages.jitter.kwargs.scale=true"], "stages.jitter.kwargs.scale: should be a number"),
        (["dqn", f"stages.a={MINE}:Counter", "stages.a.kwargs.mode=c"], "stages.a.kwargs.mode: should be 'a' or 'b'"),
        (["dqn", f"stages.a={MINE}:Counter", "stages.a.kwargs.loose=x"], "stages.a.kwargs.loose: should be a valid"),
        (["dqn", f"stages.a={MINE}:needs_a_size"], "stages.a.kwargs.size is missing"),
        (["dqn", f"stages.a={MINE}:wants_replay", "stages.a.kwargs.policy=1"], "Treadle hands wants_replay its policy"),
        (["ppo", f"stages.a={MINE}:wants_replay"], "stages.a names `buffer_`, which this run does not have"),
        (["dqn", f"stages.a={MINE}:gives_nothing"], "stages.a: .* Have it return a function of ctx"),
        (["dqn", f"stages.a={MINE}:HANDED"], "stages.a.type: .* is no stage"),
        (["dqn", "stages.a=make_reward_model"], "stages.a.type: make_reward_model is no stage"),
        (["dqn", "stages.a=trainr"], "stages.a.type: unknown stage 'trainr'. Did you mean 'trainer'"),
        (["dqn", "stages.a=mine.a"], "unknown stage 'mine.a'. Did you mean 'mine:a'"),
        (["dqn", f"stages.a={MINE}:refuses"], r"stages.a: it cannot be built, at line \d+ of .*parts.py: ValueError"),
        (["dqn", f"stages.a={MINE}:odd", "stages.a.kwargs.dtype=float64"], "stages.a.kwargs.dtype: should be a dtype"),
        (["ppo", f"recipe={MINE}:logging_itself"], "has metrics_logger, which Treadle adds itself"),
        (["dqn", "stages.a=absent:a"], "stages.a.type: cannot import 'absent'"),
        (["dqn", "stages.a=broken:a"], r"stages.a.type: cannot import 'broken', at line 2 of .*broken.py: NameError"),
        (["dqn", "stages.a=unparsed:a"], r"stages.a.type: cannot import 'unparsed', at line 1 of .*unparsed.py"),
        (["dqn", "stages.a.before=trainer"], "stages.a: should be a name, or {type"),
        (["dqn", "stages=[a]"], "stages should give each stage a name"),
        (["dqn", "stages.type=a:b"], "stages.type: a stage cannot have that name"),
        (["dqn", JITTER, "stages.jitter.befor=trainer"], "stages.jitter.befor: no such setting. Did you mean 'before'"),
        (["dqn", JITTER, "stages.jiter=null"], "stages.jiter=null would have no effect.* Did you mean 'jitter'"),
        (["dqn", JITTER, "stages.jitter.before=traner"], "stages.jitter.before: .* no stage 'traner'. Did you mean"),
        (["dqn", "stages.a={type: trainer, before: a, after: b}"], "stages.a: before and after each say where"),
        (["dqn", f"stages.trainer={MINE}:report"], "stages.trainer: the pipeline has a stage of that name"),
        (["dqn", JITTER, "stages.jitter.before=b", "stages.b={type: trainer, after: jitter}"], "go in a circle"),
        (["dqn", JITTER, "stages.jitter.after=trainer"], "stages.jitter: .*Move it with stages.jitter.before"),
        (["dqn", JITTER, "stages.jitter.before=data_pusher"], "stages.jitter: jitter reads ctx.train_data"),
        (["dqn", JITTER, f"recipe={{type: '{MINE}:replaying', kwargs: {{loops: 2}}}}"], "Write 'trainer#1'"),
        (["ppo", "recipe=on-polcy"], "recipe: unknown recipe 'on-polcy'. Did you mean 'on-policy'"),
        (["ppo", "recipe=off-policy"], "recipe names `buffer_`"),
        (["ppo", f"recipe={MINE}:gives_nothing"], "recipe: .* Have it return a list of stages"),
        (["ppo", f"recipe={MINE}:untrainable"], "recipe: trainer "),
        (["ppo", f"recipe={MINE}:pipeline", "recipe.kwargs.a=1"], "recipe.kwargs.a: pipeline takes no such keyword"),
        (["ppo", f"recipe={MINE}:pipeline", "reward_model.type=rnd"], "reward_model would have no effect"),
        (["dqn-her-bitflip", f"recipe={MINE}:pipeline"], "her puts her_data_enhancer in place of replay_sampler"),
    ],
)
def test_a_mistake_is_refused_by_its_key_before_anything_is_written(arguments, message):
    Path("broken.py").write_text("import math\nmath.sqrt(x)\n")
    Path("unparsed.py").write_text("def (:\n")
    with pytest.raises(TreadleError, match=message):
        train(*arguments)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    "change", [{"stages": {"a": "torch:load"}}, {"stages": {"a": "torch.nn:Linear"}}, {"recipe": "torch:load"}]
)
def test_a_strangers_run_may_not_name_a_librarys_function(change):
    folder = Path(train(*PPO).run_dir)
    (folder / "config.yaml").write_text((folder / "config.yaml").read_text() + yaml.safe_dump(change))
    with pytest.raises(ConfigError, match="would call torch.*, from an installed library"):
        train(resume=folder)


def test_a_run_is_evaluated_without_its_stages_module():
    Path("brief.py").write_text("def note(ctx):\n    ctx.log('note', 1)\n")
    result = train(*PPO, "stages.note=brief:note")
    Path("brief.py").unlink()
    del sys.modules["brief"]
    assert evaluate_run(Path(result.run_dir), None, None)["eval_return"] == result.eval_return


def test_the_command_line_explains_a_stage_and_exits_with_2():
    def command(*arguments):
        return subprocess.run([sys.executable, "-m", "treadle", *arguments], capture_output=True, text=True)

    Path("own.py").write_text(Path(parts.__file__).read_text())
    Path("run.yaml").write_text("extends: dqn\nstages:\n  noise: {type: 'own:jitter', before: trainer}\n")
    drawn = command("explain", "run.yaml").stdout
    assert "├ noise" in drawn
    assert "stages.noise is own:jitter(scale=0.1)" in drawn
    done = command("train", "run.yaml", "stages.noise.kwargs.scael=1")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)


def test_a_declared_function_of_the_context_takes_settings():
    @parts.stage(roles=["learner"])
    def note(ctx, policy, times: int = 1):
        ctx.log("noted", times * policy.updates)

    result = train(*PPO, stages={"note": {"type": note, "kwargs": {"times": 2}}})
    assert rows_of(result.run_dir)[-1]["noted"] == 5  # the mean of 2, 4, 6 and 8


def test_a_script_with_its_own_pipeline_refuses_them():
    def run(cfg):
        with Task().start(cfg) as task:
            task.use(parts.report).run(max_step=1)
        return task.ctx.total_step

    with pytest.raises(ConfigError, match="stages.jitter would have no effect, since this script"):
        run(treadle.load_config("ppo", JITTER))
    with pytest.raises(ConfigError, match="recipe would have no effect"):
        run(treadle.load_config("ppo", "recipe=on-policy"))
    assert run({"stages": {"easy": {"steps": 10}}, "recipe": "mine"}) == 1


def test_the_built_in_recipes_import_public_names_only():
    for path in Path(treadle.__file__).with_name("recipes").glob("*.py"):
        modules = {node.module for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)}
        assert modules <= {"engine", "middleware", "policies", "treadle", "treadle.recipes.common"}, path


def test_odd_settings_last_through_a_resume_and_another_process(workers):
    """A keyword that hides a dict's method, a default that its annotation would refuse, and a share of the run."""
    own = f"stages.a={{type: '{MINE}:odd', kwargs: {{items: 2, rate: [[0, 0], [100%, 1]]}}}}"
    result = train(*PPO, own, "run.log_every=1", "run.collectors=1")
    assert rows_of(result.run_dir)[-1]["rate"] > 1.7  # the collector logs it too, a fragment earlier
    assert "100%" in (Path(result.run_dir) / "config.yaml").read_text()
    assert train("run.env_steps=200", resume=result.run_dir).env_steps == 200


def test_files_extend_one_another_with_their_modules_and_no_misspelt_removal():
    Path("base").mkdir()
    Path("base/beside_it.py").write_text("def note(ctx, a=1): pass\ndef other(ctx, b=1): pass\n")
    Path("base/run.yaml").write_text("extends: dqn\nstages:\n  note: {type: 'beside_it:note', kwargs: {a: 2}}\n")
    Path("child.yaml").write_text("extends: base/run.yaml\n")
    cfg = treadle.load_config("child.yaml", "stages.note=beside_it:other", "stages.note.kwargs.b=3")
    assert cfg.stages.note.kwargs == {"b": 3}
    Path("child.yaml").write_text("extends: base/run.yaml\nstages: {notte: null}\n")
    with pytest.raises(ConfigError, match="stages.notte=null would have no effect"):
        treadle.load_config("child.yaml")


def test_settings_that_a_change_leaves_idle_are_pointed_out_once(said):
    train(*DQN, "reward_model.type=rnd", stages={"a": placed("report", replace="reward_estimator")})
    assert sum(said("stages.a takes the place of reward_estimator and does not name `cfg`")) == 1
    train(
        *DQN,
        "policy.nstep=1",
        recipe=lambda cfg, policy, envs, buffer_: [
            *parts.replaying(cfg, policy, envs, buffer_, 0),
            parts.replay_sampler(cfg, buffer_),
            parts.trainer(cfg, policy),
        ],
    )
    assert sum(said("the trainer is in no update_loop")) == 1


def test_compare_checks_every_pipeline_before_its_first_run():
    with pytest.raises(ConfigError, match="With stages.jitter.before=data_pusher: stages.jitter: jitter reads"):
        compare(variants_of("dqn", [JITTER, "stages.jitter.before=trainer,data_pusher"], 1), Path("out"))
    assert not Path("out").exists()
