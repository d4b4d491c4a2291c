import threading
import time

import numpy as np
import pytest

from engine import Context, Role, Task, TreadleError, WiringError, checkpoint, stage, task
from engine.runner.context import peek, renew, set_lazy
from tests.helpers import config, run


def test_a_field_kept_once_lasts_and_others_reset():
    def count(ctx):
        if ctx.total_step == 0:
            ctx.keep("kept_count")
        ctx.kept_count += 1
        ctx.loose_count += 1
        ctx.seen.append(ctx.train_data)
        ctx.train_data = "batch"
        ctx.env_step += 2

    ctx = run(count, steps=5, kept_count=0, loose_count=0, seen=[])
    assert (ctx.kept_count, ctx.loose_count, ctx.seen, ctx.env_step, ctx.total_step) == (5, 1, [None], 10, 5)


def test_a_field_from_the_last_iteration_is_gone_and_the_error_says_why():
    def once(ctx):
        if ctx.total_step == 0:
            ctx.score = 1
        return ctx.score

    with pytest.raises(AttributeError, match=r"no field 'score'.*ctx\.keep"):
        run(once, steps=2)


def wrapping(name, events):
    def middleware(ctx):
        events.append(f"{name} in")
        try:
            yield
            events.append(f"{name} out")
        except KeyError as error:
            events.append(f"{name} sees {error}")
            raise
        finally:
            events.append(f"{name} finally")

    return middleware


def test_generators_resume_last_first():
    events = []
    run(wrapping("a", events), wrapping("b", events), lambda ctx: events.append("c"))
    assert events == ["a in", "b in", "c", "b out", "b finally", "a out", "a finally"]


def test_an_exception_arrives_at_each_yield_and_then_at_the_caller():
    events = []
    with pytest.raises(KeyError):
        run(wrapping("a", events), wrapping("b", events), lambda ctx: {}["c"])
    assert events == ["a in", "b in", "b sees 'c'", "b finally", "a sees 'c'", "a finally"]


def test_a_stage_can_handle_a_later_stages_exception():
    events = []

    def forgiving(ctx):
        try:
            yield
        except KeyError:
            events.append("handled")

    run(wrapping("a", events), forgiving, lambda ctx: {}["c"])
    assert events == ["a in", "handled", "a out", "a finally"]


def test_yielding_twice_is_an_error():
    def greedy(ctx):
        yield
        yield

    with pytest.raises(WiringError, match="greedy yielded twice"):
        run(greedy)


def test_finish_lets_the_iteration_end():
    def stop(ctx):
        task.finish = ctx.total_step == 2

    calls = []
    run(stop, calls.append, steps=10)
    assert len(calls) == 3


@pytest.mark.parametrize("kind", ["function", "class"])
@pytest.mark.parametrize(("roles", "runs"), [([], True), ([Role.LEARNER], True), ([Role.COLLECTOR], False)])
def test_a_factory_runs_only_in_its_roles(kind, roles, runs):
    events = []

    @stage(roles=[Role.LEARNER], writes=["lesson"])
    def function_stage():
        events.append("built")
        return lambda ctx: events.append("ran")

    @stage(roles=[Role.LEARNER], writes=["lesson"])
    class ClassStage:
        def __init__(self):
            events.append("built")

        def __call__(self, ctx):
            events.append("ran")

    with task.start():
        for role in roles:
            task.add_role(role)
        task.use(function_stage() if kind == "function" else ClassStage())
        task.run(max_step=1)
        assert task.pipeline.slots[0].writes == ["lesson"]
    assert events == (["built", "ran"] if runs else [])


def test_a_role_can_be_checked_by_hand():
    def by_hand():
        return (lambda ctx: 1 / 0) if task.has_role(task.role.LEARNER) else task.void()

    with task.start():
        assert not task.router.is_active
        task.add_role(task.role.COLLECTOR)
        task.use(by_hand()).run(max_step=2)
        assert task.ctx.total_step == 2


def test_tasks_one_after_another_share_nothing():
    with task.start():
        task.add_role(Role.COLLECTOR)
        task.use(lambda ctx: setattr(task, "finish", True)).run()
    with task.start():
        assert (task.has_role(Role.LEARNER), task.finish, task.pipeline.slots) == (True, False, [])


def test_tasks_in_two_threads_share_nothing():
    both_running, steps = threading.Barrier(2, timeout=30), {}

    def work(limit):
        def count(ctx):
            if ctx.total_step == 0:
                both_running.wait()
            task.finish = ctx.total_step + 1 == limit

        with task.start():
            task.use(count).run()
            steps[limit] = task.ctx.total_step

    threads = [threading.Thread(target=work, args=(limit,)) for limit in (3, 7)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert steps == {3: 3, 7: 7}


def test_generators_depend_on_seed_role_process_and_purpose():
    def draw(seed=0, role=Role.COLLECTOR, index=0, restarts=0, purpose="a"):
        with Task().start({"seed": seed}) as started:
            started.add_role(role)
            started.router.index, started.router.restarts = index, restarts
            return started.rng(purpose).random()

    assert draw() == draw()
    assert len({draw(), draw(seed=1), draw(role=Role.LEARNER), draw(index=1), draw(restarts=1), draw(purpose="b")}) == 6
    assert draw(role=Role.LEARNER, index=1) == draw(role=Role.LEARNER)  # so that learners draw the same batches


def test_each_stage_is_timed_without_the_stages_after_it_and_evaluation_is_not_training():
    def outer(ctx):
        yield
        time.sleep(0.01)

    @stage(roles=[Role.EVALUATOR])
    def slow_evaluator():
        return lambda ctx: time.sleep(0.3)

    with task.start() as timed:
        timed.use(outer).use(slow_evaluator()).run(max_step=2)
    first, second = timed.pipeline.slots
    assert (first.calls, second.calls) == (2, 2)
    assert 0.02 <= first.seconds <= timed.train_seconds < 0.6 <= second.seconds


class Tally:
    def __init__(self):
        self.count = np.zeros(1)

    def __call__(self, ctx):
        self.count += 1
        ctx.env_step += 10

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


@stage()
def sharing(tally):
    return lambda ctx: None


def test_checkpoints_are_periodic_and_final_and_hold_each_part_once():
    def build(started):
        own, shared = Tally(), Tally()
        started.use(own).use(Tally()).use(sharing(shared)).use(sharing(shared))
        return own

    with task.start(config("dqn", "run.checkpoint_every=60")) as first:
        build(first)
        first.run(max_step=7)
    names = sorted(path.name for path in (first.run_dir / "checkpoints").iterdir())
    assert [int(name.partition("-")[2]) for name in names] == [3, 6, 7]
    state = checkpoint.load(checkpoint.latest(first.run_dir))
    assert list(state["parts"]) == ["Tally", "Tally#2", "tally"]
    with task.start() as second:
        own = build(second)
        second.load_state_dict(state)
        second.run(max_step=1)
    assert (own.count.tolist(), second.ctx.env_step, second.ctx.total_step) == ([8], 160, 8)


def test_state_that_cannot_be_saved_is_refused_before_the_first_step(tmp_path):
    odd = Tally()
    odd.count = {1, 2}
    with task.start(config()), pytest.raises(TreadleError, match="Tally/count, a set"):
        task.use(odd).run(max_step=1)
    assert not (tmp_path / "runs").exists()


def test_a_folder_with_files_is_never_reused(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with task.start(config(), out=tmp_path), pytest.raises(TreadleError, match="already holds files"):
        task.use(Tally()).run(max_step=1)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_a_context_subclass_gives_fields_their_starting_values():
    class Scored(Context):
        score = 3

    @stage(reads=["score"], writes=["score"])
    def double():
        return lambda ctx: setattr(ctx, "score", 2 * ctx.score)

    with task.start(ctx=Scored()):
        task.use(double()).run(max_step=3)
        assert task.ctx.score == 6


def test_what_was_built_before_the_start_does_not_change_a_runs_random_numbers():
    used, fresh = Task(), Task()
    used.rng("policy")
    with used.start(), fresh.start():
        assert used.rng("policy").random() == fresh.rng("policy").random()


def test_a_field_that_is_handed_over_is_built_once_and_only_if_it_is_read():
    ctx, built = Context(), []

    def build(columns):
        built.append(columns)
        return [columns]

    set_lazy(ctx, "train_data", "first", build)
    assert (peek(ctx, "train_data"), built) == ("first", [])
    ctx.train_data.append("edited")
    assert (peek(ctx, "train_data"), built) == (["first", "edited"], ["first"])
    set_lazy(ctx, "train_data", "second", build)
    ctx.train_data = None
    assert (peek(ctx, "train_data"), ctx.train_data) == (None, None)
    set_lazy(ctx, "trajectories", "third", build)
    ctx.keep("trajectories")
    renew(ctx, {})
    assert (ctx.trajectories, ctx.train_data) == (["third"], None)
