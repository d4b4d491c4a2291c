import json

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from engine import make_envs, task
from middleware import interaction_evaluator, metrics_logger, progress_bar
from tests.helpers import Counter, Spy, config, counters, run


def advance(ctx):
    ctx.env_step += 10
    ctx.log("score", ctx.env_step)


def test_evaluation_is_greedy_and_does_not_favour_short_episodes():
    cfg, policy = config("dqn", "eval.episodes=4"), Spy()
    ctx = run(interaction_evaluator(cfg, policy, counters(cfg, 1, 4)))
    assert (ctx.eval_value, ctx.metrics["final/length"], ctx.env_step) == ((1 + 10) / 2, [2.5], 0)
    assert set(policy.explorations) == {None}


def test_evaluation_is_periodic_and_can_stop_the_run():
    def evaluated_at(*assignments):
        cfg, steps = config("dqn", "eval.every=25", "eval.episodes=1", *assignments), []
        with task.start():
            task.use(advance).use(interaction_evaluator(cfg, Spy(), counters(cfg, 2)))
            task.use(lambda ctx: ctx.eval_value and steps.append(ctx.env_step)).run(max_step=8)
        return steps

    assert evaluated_at() == evaluated_at("eval.stop_value=3.1") == [30, 50, 80]
    assert evaluated_at("eval.stop_value=3") == [30]


def test_an_endless_episode_is_cut_off_aloud(said):
    cfg = config("dqn", "eval.episodes=3", "eval.max_episode_steps=4")
    assert run(interaction_evaluator(cfg, Spy(), counters(cfg, -1, -1))).eval_value == 10
    assert said("eval.max_episode_steps") == [True]


@pytest.mark.parametrize("logger_first", [True, False])
def test_metrics_reach_the_file_tensorboard_and_sinks_wherever_the_logger_stands(logger_first):
    cfg, sunk = config("dqn", "run.log_every=20", "eval.episodes=1"), []
    with task.start(cfg) as logged:
        stages = [advance, interaction_evaluator(cfg, Spy(), counters(cfg, 2)), metrics_logger(cfg, sunk.append)]
        for each in stages[::-1] if logger_first else stages:
            task.use(each)
        task.run(max_step=5)
    rows = [json.loads(line) for line in (logged.run_dir / "metrics.jsonl").read_text().splitlines()]
    events = EventAccumulator(str(logged.run_dir)).Reload().Scalars("score")
    expected = [(20, 15), (40, 35), (50, 50)]
    assert [(row["env_step"], row["score"]) for row in rows] == [(e.step, e.value) for e in events] == expected
    assert (rows[-1]["final/return"], sunk) == (3, rows)


def test_metrics_survive_a_crash_and_stay_valid_json():
    def crash(ctx):
        ctx.log("odd", float("nan"))
        raise KeyError

    with pytest.raises(KeyError), task.start(cfg := config()) as crashed:
        task.use(metrics_logger(cfg)).use(advance).use(crash).run()
    row = json.loads((crashed.run_dir / "metrics.jsonl").read_text())
    assert (row["env_step"], row["score"], row["odd"]) == (10, 10, None)


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_is_a_bar_in_a_terminal_and_plain_lines_elsewhere(terminal, capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(terminal)))
    monkeypatch.setenv("TERM", "xterm")
    run(advance, progress_bar(config("dqn", "run.env_steps=200")), steps=20)
    out, err = capsys.readouterr()
    assert (out, "200 steps" in err, "\x1b[" in err, "100%" in err) == ("", True, terminal, terminal)
    assert terminal or len(err.splitlines()) == 10


def test_progress_gives_no_rate_before_it_has_measured_one(capsys):
    run(advance, progress_bar(config("dqn", "run.env_steps=20")), steps=2)
    assert ["/s" in line for line in capsys.readouterr().err.splitlines()] == [False, True]


def test_cutting_one_episode_off_loses_no_other():
    class Alternating(Counter):
        """Its episodes are endless and 3 steps long by turns, so one that is thrown away changes the mean."""

        def reset(self, **options):
            self.length = 3 if self.length == -1 else -1
            return super().reset(**options)

    cfg, firsts = config("dqn", "eval.episodes=8", "eval.max_episode_steps=4", "env.num_envs=2"), iter([-1, 3])
    envs = make_envs(cfg, env=lambda: Alternating(next(firsts)))
    assert run(interaction_evaluator(cfg, Spy(), envs)).metrics["final/length"] == [3.5]
