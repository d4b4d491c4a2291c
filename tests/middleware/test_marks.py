"""A user's stage states its place with marks, and is held to the rules of the built-in ones."""

import ast
from pathlib import Path

import numpy as np
import pytest

import middleware as m
from engine import (
    Context,
    Mark,
    ReplayBuffer,
    Role,
    TreadleError,
    WiringError,
    make_batch,
    replace_columns,
    stage,
    task,
)
from tests.helpers import Spy, config, counters, episode, listed, run
from tests.middleware.test_wiring import build

ROOT = Path(__file__).parents[2]
BATCH = {"reads": ["train_data"], "writes": ["train_data"]}
FRESH = {"reads": ["trajectories|episodes"], "writes": ["trajectories|episodes"]}


def checked(preset, text, **declared):
    """`mine` is a stage that declares this, and that a config has renamed."""

    def own():
        made = stage(roles=[Role.LEARNER], **declared)(lambda ctx: None)
        made.__stage_name__ = "mine"
        return made

    with task.start():
        build(text, preset, mine=own)
        task.check()


@pytest.mark.parametrize(
    ("preset", "right", "wrong", "declared", "message"),
    [
        (
            "ppo",
            "steps mine post train",
            "steps post mine train",
            FRESH | {"adds": Mark.REWARDED},
            "mine changes the rewards in ctx.trajectories after postprocessor has used them. Put it before postproc",
        ),
        (
            "dqn",
            "steps push [sample mine nstep train]",
            "steps push [sample nstep mine train]",
            BATCH | {"adds": Mark.REWARDED},
            "mine changes the rewards in ctx.train_data after nstep_reward_enhancer has used them. Put it before nstep",
        ),
        (
            "dqn",
            "steps push [sample mine reward nstep train]",
            "steps push [sample reward mine nstep train]",
            BATCH | {"adds": Mark.RELABELLED},
            "mine cannot relabel ctx.train_data: reward_estimator has used its old goals. Put it before reward_est",
        ),
        (
            "dqn",
            "steps push [sample mine nstep train]",
            "steps push [sample nstep train mine]",
            BATCH,
            "never sees what mine puts in ctx.train_data, since no later stage reads it. Put mine earlier.",
        ),
        (
            "dqn",
            "steps push [sample mine nstep train]",
            "steps mine push [sample nstep train]",
            dict.fromkeys(["reads", "writes"], "trajectories|episodes|train_data") | {"adds": Mark.REWARDED},
            "would store ctx.trajectories with the rewards of mine, which go stale in replay. Put mine after the samp",
        ),
        (
            "ppo",
            "steps mine post train",
            "episodes mine post train",
            FRESH | {"requires": Mark.FRAGMENTS},
            "mine needs ctx.episodes to be cut into fragments, and that from EpisodeCollector is not. Put it after a S",
        ),
        (
            "dqn",
            "steps push [sample nstep mine train]",
            "steps push [sample mine nstep train]",
            BATCH | {"forbids": {Mark.WINDOWS: "Fold what {by} draws."}},
            "mine cannot take ctx.train_data from replay_sampler, once it is in windows. Fold what replay_sampler draw",
        ),
        (
            "ppo",
            "mine steps post train",
            "steps mine post train",
            {"writes": ["collect_kwargs"], "forbids": Mark.COLLECTED},
            "mine follows StepCollector, whose data is collected. Put it before StepCollector.",
        ),
        (
            "dqn",
            "steps push [sample mine train]",
            "steps push [sample nstep mine train]",
            BATCH | {"adds": Mark.FOLDED},
            "mine would fold ctx.train_data again after nstep_reward_enhancer",
        ),
        (
            "dqn",
            "steps push [sample nstep mine]",
            "steps push [sample nstep] mine",
            {"reads": ["train_data"], "adds": Mark.TRAINED_ON},
            "mine would train on only the last ctx.train_data that update_loop draws",
        ),
    ],
)
def test_a_declared_stage_is_taken_in_its_place_and_refused_out_of_it(preset, right, wrong, declared, message):
    checked(preset, right, **declared)
    with pytest.raises(WiringError, match=message) as refusal:
        checked(preset, wrong, **declared)
    assert refusal.value.stage == "mine"


@pytest.mark.parametrize(("after", "warnings"), [("undeclared", [True]), ("train", [])])
def test_a_change_after_training_that_a_later_stage_may_use_is_pointed_out(after, warnings, said):
    checked("ppo", f"steps post train mine {after}", **BATCH)
    assert said("mine changes ctx.train_data after trainer has trained on it") == warnings


def test_an_undeclared_stage_may_have_added_a_required_mark():
    declared = BATCH | {"requires": Mark.RELABELLED}
    checked("dqn", "steps push [sample undeclared mine nstep train]", **declared)
    with pytest.raises(WiringError, match="Put it after a stage that adds Mark.RELABELLED"):
        checked("dqn", "steps push [sample mine nstep train]", **declared)


def test_marks_may_depend_on_the_factorys_arguments():
    @stage(**BATCH, forbids=lambda strict: [Mark.REPLAYED] * strict)
    def picky(strict=False):
        return lambda ctx: None

    cfg, buffer_ = config(), ReplayBuffer(4)
    buffer_.push(episode([1]))
    run(m.replay_sampler(cfg, buffer_), picky())
    with pytest.raises(WiringError, match="picky cannot take ctx.train_data from replay_sampler"):
        run(m.replay_sampler(cfg, buffer_), picky(strict=True))


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"forbids": "folded"}, "forbids 'folded', which is no mark. Did you mean 'FOLDED'"),
        ({"adds": ["train_data"]}, "adds 'train_data', which is no mark"),
        ({"requires": lambda polcy: ()}, "`requires` takes polcy"),
    ],
)
def test_a_faulty_declaration_is_refused_as_it_is_made(declared, message):
    with pytest.raises(WiringError, match=message):
        stage(**declared)(lambda policy: None)


def test_a_wire_function_still_adds_its_own_rule():
    @stage(wire=lambda wiring, arguments: wiring.refuse(f"is {arguments['mood']}", "Wait."))
    def moody(mood):
        return lambda ctx: None

    with pytest.raises(WiringError, match="moody is tired. Wait."):
        run(moody("tired"))


def test_a_sampler_of_ones_own_has_the_built_in_ones_rules():
    @stage(roles=[Role.LEARNER], writes=["train_data"], adds=Mark.REPLAYED)
    class Newest(m.Sampler):
        def draw(self, beta):
            return self.buffer.gather(self.buffer.rings.episode_ends()[-1:])

    cfg, buffer_, policy = config(), ReplayBuffer(4), Spy()
    with pytest.raises(WiringError, match="Newest draws ctx.train_data from a replay that nothing fills"):
        run(Newest(cfg, buffer_), m.trainer(cfg, policy))
    buffer_.push(episode([1, 2, 3]))
    run(Newest(cfg, buffer_), m.trainer(cfg, policy))
    assert listed(policy.batches[0], "reward") == 3


class Stamp:
    calls = 0

    def before_store(self, ctx):
        self.calls += 1
        ctx.trajectories = replace_columns(ctx.trajectories, stamp=ctx.trajectories.reward * 10)

    def __call__(self, ctx):
        pass


def test_before_store_comes_once_an_iteration_and_its_columns_are_stored():
    cfg = config("dqn", "policy.collect.steps_per_env=2", "policy.learn.updates_per_step=3")
    buffer_, stamp = ReplayBuffer(8), Stamp()
    collector = m.StepCollector(cfg, Spy(), counters(cfg, 9))
    run(collector, m.data_pusher(cfg, buffer_), m.update_loop(cfg, stamp), steps=2)
    assert (stamp.calls, listed(buffer_.gather(np.arange(4)), "stamp")) == (2, [10, 20, 30, 40])


def test_before_store_stays_among_one_policys_stages():
    class Part:
        def __init__(self, part, *stages):
            self.part, self.pipeline = part, type(task.pipeline)(stages)

    own, others, sender = Stamp(), Stamp(), object()
    pipeline = type(task.pipeline)([Stamp(), Part("a", sender), Part("b", others), Part("a", own)])
    assert pipeline.listeners("before_store", sender) == [own.before_store]


@pytest.mark.parametrize("name", ["weight", "row_id", "bonus", "value_gamma"])
def test_any_policy_is_refused_a_reserved_column(name):
    class Recording(Spy):
        def compute_actions(self, obs, **options):
            return *super().compute_actions(obs, **options)[:2], {name: np.ones(1)}

    cfg = config()
    with pytest.raises(TreadleError, match=f"Recording records a column `{name}`"):
        run(m.StepCollector(cfg, Recording(), counters(cfg, 2)))


def test_an_assembler_gives_an_episode_once_it_has_ended():
    def fragment(rows):
        return make_batch({name: column[:, None] for name, column in rows.items()})

    assembler = m.EpisodeAssembler(["reward"], longest=2)
    assert [assembler.add(fragment(episode([reward]))) for reward in (1, 2, 3)] == [None] * 3
    assert assembler.add(fragment(episode([4], "terminated"))).reward.tolist() == [2, 3, 4]


def test_fresh_rows_are_the_valid_ones_of_one_stream_after_another():
    columns = {"reward": np.float32([[1, 2], [3, 4]]), "valid": np.array([[True, True], [False, True]])}

    def read(field, **more):
        ctx = Context()
        setattr(ctx, field, make_batch({**columns, "obs": np.zeros((2, 2)), **more}))
        rows = m.fresh_rows(ctx, ["reward", "restarted"])
        assert rows.keys() == {"reward", "valid", "stream"}
        return rows.reward.tolist(), rows.stream.tolist()

    assert read("trajectories") == ([1, 2, 4], [0, 1, 1])
    assert read("trajectories", stream=np.array([[6, 7], [6, 7]])) == ([1, 2, 4], [6, 7, 7])
    assert read("episodes") == ([1, 2, 4], [0, 0, 1])
    assert m.fresh_rows(Context(), ["reward"]) is None


def imports_of(path):
    nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
    plain = {each.name for node in nodes if isinstance(node, ast.Import) for each in node.names}
    return nodes, plain | {node.module for node in nodes if isinstance(node, ast.ImportFrom)}


@pytest.mark.parametrize(
    ("module", "helpers"),
    [
        ("learn.sil", "settings"),
        ("model_based.mbpo", "settings dynamics env_functions"),
        ("sample.her", "settings goals goal_functions her_episodes"),
        ("sample.mixed", ""),
        ("sample.random_shift", ""),
        ("learn.assessment", ""),
        ("multi_agent.self_play", ""),
        ("multi_agent.teams", ""),
    ],
)
def test_the_stages_of_single_methods_are_written_with_public_names(module, helpers):
    nodes, imported = imports_of(ROOT / "middleware" / f"{module.replace('.', '/')}.py")
    own = {f"middleware.{module.partition('.')[0]}.{helper}" for helper in helpers.split()}
    inner = {name for name in imported if name.startswith(("engine.", "middleware.", "policies.", "treadle"))}
    assert inner - own == set()
    assert [node for node in nodes if isinstance(node, ast.keyword) and node.arg == "wire"] == []
    private = [node for node in nodes if isinstance(node, ast.Attribute) and node.attr[0] == "_" != node.attr[1]]
    assert {ast.unparse(node.value) for node in private} <= {"self"}
    defined = {node.attr for node in private if isinstance(node.ctx, ast.Store)}
    defined |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    assert {node.attr for node in private} <= defined  # and not inherited
    texts = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    assert defined.isdisjoint(text for text in texts if text.startswith("_"))  # as getattr would take


def test_the_runner_knows_no_processes():
    imported = set().union(*(imports_of(path)[1] for path in ROOT.glob("engine/runner/*.py")))
    assert "engine.runner.coordinator" in imported
    assert [name for name in imported if name.startswith("engine.distributed")] == []
