"""Whole runs with a teacher that answers at once."""

import shutil
from itertools import count
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import treadle
from engine import ConfigError, Task, TreadleError, checkpoint, make_envs
from engine.compiler.native.program import Program
from engine.data.batch import to_arrays
from engine.data.columns import Columns
from middleware import make_reward_model
from tests.helpers import episode, fragment
from tests.middleware.reward_models.test_by_hand import set_line
from tests.preferences.parts import SAC, TASK, TAUGHT, answers_in, last_logged, taught
from tests.resume.stopping import assert_stops_change_nothing, ctrl_c_in, resume
from tests.roles.parts import rows_of
from treadle import envs as bundled
from treadle.testing import check

ASKED = []


def further_east(left, right, margin: float = 0.0):
    ASKED.append((left, right))
    lead = right.next_obs[:, 0].sum() - left.next_obs[:, 0].sum()
    return "equal" if abs(lead) <= margin else "right" if lead > 0 else "left"


def unpaid(steps):
    return gym.wrappers.TransformReward(bundled.Navigation(steps), lambda reward: 1000 * reward + 7)


def test_the_agent_never_sees_the_environments_reward_and_the_budget_is_kept():
    ASKED.clear()
    run = taught(f"reward_model.teacher={__name__}:further_east")
    assert len(ASKED) == last_logged(run.run_dir, "reward/preferences/labels") == 12
    assert {len(segment.reward) for pair in ASKED for segment in pair} == {5}
    assert taught(reward_model={"teacher": further_east}, env=unpaid).weights_sha256 == run.weights_sha256
    assert taught().weights_sha256 != run.weights_sha256


def test_a_teachers_name_and_its_settings_come_in_either_order():
    given = [f"reward_model.teacher={__name__}:further_east", "reward_model.teacher.kwargs.margin=99"]
    for settings in (given, given[::-1]):
        assert treadle.load_config(*TAUGHT, *settings).reward_model.teacher.kwargs == {"margin": 99}
    run = taught(*given)
    assert set(answers_in(run.run_dir).values()) == {"equal"}
    assert "reward/preferences/accuracy" not in Path(run.run_dir, "metrics.jsonl").read_text()  # so it explores on


def walks(seed):
    """Four episodes, each of which stays in one place and is paid how far east that is."""
    places = np.random.default_rng(seed).uniform(-1, 1, (4, 1, 2)).astype(np.float32).repeat(5, 1)
    rows = [episode(at[:, 0], "truncated", obs=at, next_obs=at, action=0 * at) for at in places]
    return fragment(*rows)


def model_of(*settings, **overrides):
    rounds = "reward_model.exploration_steps=40", "reward_model.round_steps=20"
    cfg = treadle.load_config(*TAUGHT, *rounds, *settings, **overrides)
    return make_reward_model(cfg, make_envs(cfg))


def test_it_pays_for_exploring_until_the_first_labels_and_then_the_mean_of_its_networks():
    rows = Columns({name: column[0] for name, column in to_arrays(walks(9)).items()})
    with Task().start():
        model = model_of("reward_model.labels=30", "reward_model.updates=10", "reward_model.learning_rate=0.01")
        visited = np.float32([[0, 0]] * 4 + [[1, 0]] * 2 + [[3, 0]] * 14)
        model.observe(fragment(episode([0] * 20, obs=visited, next_obs=visited, action=visited)))
        # The fifth nearest are 1, 0 and 2 away.
        assert model.estimate(Columns(next_obs=np.float32([[0, 0], [3, 0], [5, 0]]))).tolist() == pytest.approx(
            [1, 0, 2], abs=1e-2
        )
        for seed in range(1, 11):
            model.observe(walks(seed))
        assert model.estimate(rows).argsort().tolist() == rows.reward.argsort().tolist()
        for network, value in zip(model.networks.values(), (0.1, 0.2, 0.6), strict=True):
            torch.nn.init.zeros_(network.layers[-1].weight)
            torch.nn.init.constant_(network.layers[-1].bias, np.arctanh(value))
        assert model.estimate(rows).tolist() == pytest.approx([0.3] * 4)


def test_each_label_is_kept_from_one_network():
    def weights(flipped):
        numbers = count(1)

        def teacher(left, right):
            return "right" if next(numbers) == flipped else "left"

        with Task().start():
            model = model_of("reward_model.updates=4", reward_model={"teacher": teacher})
            for seed in range(2):
                model.observe(walks(seed))
        return [checkpoint.weights_sha256(network.state_dict()) for network in model.networks.values()]

    usual = weights(None)
    for number in (1, 2, 3):
        assert np.equal(weights(number), usual).tolist() == [index == number % 3 for index in range(3)]


def test_the_accuracy_asks_that_network_alone():
    """Two networks are always right and one is always wrong, so their mean would always be right."""
    with Task().start():
        model = model_of("reward_model.hidden_sizes=[]", "reward_model.learning_rate=1e-9")
        for network, sign in zip(model.networks.values(), (1, 1, -1), strict=True):
            set_line(network, sign, 0, 0, 0)
        for seed in range(5):
            model.observe(walks(seed))
    assert model.update(None)["accuracy"] == pytest.approx(8 / 12)


PPO = ("ppo", *TASK, "env.num_envs=2", "policy.collect.steps_per_env=7", "policy.learn.batch_size=7")
PPO += ("policy.learn.epochs=1", *TAUGHT[len(SAC) :])


@pytest.mark.parametrize("settings", [(*TAUGHT, "policy.nstep=3"), PPO], ids=["3-step sac", "ppo"])
def test_it_resumes_exactly_with_the_same_labels_on_disk(settings):
    assert_stops_change_nothing(*settings, "reward_model.teacher.kwargs.mistakes=0.3", stops=(1, 4, 6, 10))
    (straight,) = Path("runs").iterdir()
    assert answers_in("stopped") == answers_in(straight)
    assert len(answers_in("stopped")) == 12


def test_its_agent_loads_where_the_teacher_cannot_be_imported(monkeypatch):
    run = taught(reward_model={"teacher": lambda left, right: "left"})
    monkeypatch.setattr("engine.config.imports._registered", {})
    assert treadle.load(run.run_dir).act(np.zeros(2, np.float32)).shape == (2,)
    with pytest.raises(ConfigError, match="reward_model.teacher: .* cannot be imported"):
        resume(run.run_dir, "run.env_steps=300")


def test_a_resumed_run_may_ask_for_more():
    taught(out="run")
    given = answers_in("run")
    shutil.rmtree("run/labels")
    resume("run", "run.env_steps=400", "reward_model.labels=18", "reward_model.round_labels=2")
    assert answers_in("run").items() > given.items()
    counts = {row["reward/preferences/labels"] for row in rows_of("run") if row["env_step"] > 230}
    assert counts >= {16, 18}


def test_a_resumed_run_reads_answers_that_were_edited():
    taught(out="run")
    shutil.copytree("run", "edited")
    Path("edited/labels/000001.txt").write_text("skip")
    assert len({resume(folder, "run.env_steps=250").weights_sha256 for folder in ("run", "edited")}) == 2


def test_no_pair_is_asked_about_twice_and_a_shortfall_is_named(said):
    ASKED.clear()
    taught("reward_model.recent_segments=2", "reward_model.round_steps=1", reward_model={"teacher": further_east})
    assert len({frozenset(segment.obs.tobytes() for segment in pair) for pair in ASKED}) == len(ASKED) == 12
    taught("reward_model.recent_segments=2")
    assert any(said("distinct pairs could be made"))


def test_a_run_with_only_ties_says_that_it_learned_nothing_and_is_no_start_for_another(said):
    taught("reward_model.teacher.kwargs.tie_within=99", out="ties")
    assert any(said("No reward was learned from 12 answers"))
    with pytest.raises(ConfigError, match="no label there prefers"):
        taught("reward_model.labels=0", "reward_model.labels_from=ties")
    with pytest.raises(ConfigError, match="ties ended before preferences had learned"):
        treadle.train(*SAC, reward_model={"type": "saved", "run": "ties"}, progress=False)


def test_its_reward_and_its_loss_are_compiled(monkeypatch):
    def estimates(compiles):
        with Task().start(treadle.load_config(*TAUGHT, f"run.compile={compiles}")):
            model = model_of()
            for seed in range(5):
                model.observe(walks(seed))
            return model.estimate(rows)

    rows, calls, run = Columns(to_arrays(walks(9)[0])), [], Program.__call__
    monkeypatch.setattr(Program, "__call__", lambda *arguments: calls.append(set(made := run(*arguments))) or made)
    torch.testing.assert_close(estimates("true"), estimates("false"), rtol=1e-3, atol=1e-4)
    assert len(calls) >= 10  # of 12 updates, the first two of which may be eager
    assert calls[-1] == {"result"}


def test_collectors_feed_it(workers):
    run = taught("run.collectors=2")
    assert len(answers_in(run.run_dir)) == 12


def test_check_needs_nobody_at_the_page():
    assert check(*TAUGHT, "reward_model.teacher=browser", skip=["roles", "compile"])["resume"].holds


@pytest.fixture
def labelled():
    taught(out="first")
    return Path("first/labels")


def test_another_run_learns_from_the_labels_and_then_needs_them_no_more(labelled):
    assert load_file(labelled / "000012.safetensors")["state/left/obs"].shape == (5, 2)
    again = "reward_model.labels=0", "reward_model.labels_from=first"
    straight = taught(*again)
    assert not Path(straight.run_dir, "labels").exists()
    for path in labelled.glob("*.txt"):  # as an editor might save them
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().title().replace(b"\n", b" \r\n"))
    with ctrl_c_in(3):
        taught(*again, "reward_model.labels_from=[first, first/labels]", out="stopped")
    (labelled / "000001.txt").write_text({"left": "right"}.get(answers_in("first")[1].strip("\ufeff").lower(), "left"))
    assert taught(*again).weights_sha256 != straight.weights_sha256
    shutil.rmtree("first")
    assert resume("stopped").weights_sha256 == straight.weights_sha256


@pytest.mark.parametrize(
    ("damage", "settings", "message"),
    [
        (lambda folder: (folder / "000002.txt").write_text("lft"), [], "000002.txt should hold one of the words"),
        (lambda folder: (folder / "000003.safetensors").write_bytes(b"?"), [], "Cannot read .*000003.safetensors"),
        (shutil.rmtree, [], "first holds no labels"),
        (str, ["env.id=Pendulum-v1", "env.kwargs=null"], "has the observation_space"),
    ],
)
def test_labels_that_cannot_be_used_are_named(labelled, damage, settings, message):
    damage(labelled)
    with pytest.raises(TreadleError, match=message):
        taught("reward_model.labels_from=first", *settings)
    assert not list(Path("runs").glob("*/checkpoints"))


def test_labels_of_format_1_are_read():
    stored = {"labels": 0, "labels_from": Path(__file__).with_name("format-1")}
    run = taught("env.id=Pendulum-v1", "env.kwargs=null", "run.env_steps=40", reward_model=stored)
    earlier = checkpoint.load(checkpoint.latest(Path(run.run_dir)))["parts"]["reward_model"]["earlier"]
    assert [segment["obs"].shape for pair in earlier["pairs"].values() for segment in pair] == [(50, 3)] * 6
    assert len(earlier["answers"]) == 3
    assert last_logged(run.run_dir, "reward/preferences/loss") > 0


def test_a_run_that_is_too_short_for_its_labels_says_so(said):
    taught("reward_model.round_steps=100")
    assert any(said("will end after 6 of reward_model.labels=12"))


def undecided(left, right):
    return 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("teacher=scriptd", "unknown teacher 'scriptd'. Did you mean"),
        ("teacher.kwargs.mistakes=10", "teacher.kwargs.mistakes: should be less than or equal to 1.*`mistakes=0.0`"),
        ("teacher.kwargs.port=80", "scripted takes no such keyword"),
        ("teacher=browser teacher.kwargs.mistakes=0.1", "takes no such keyword"),
        (f"teacher={__name__}:walks", r"called with \(left, right"),
        (f"teacher={__name__}:undecided", "should return one of 'left', 'right', 'equal', 'skip' .got 1"),
        ("labels=0", "nothing to learn from"),
        ("ensemble_size=1", "greater than or equal to 2"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(TreadleError, match=message):
        taught(*(f"reward_model.{each}" for each in settings.split()))


class Blind(bundled.Navigation):
    def draw(self):
        return None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["env.id=tests.learning.tasks:Point", "env.kwargs=null"], "takes no render_mode"),
        ([f"env.id={__name__}:Blind"], "drew no colour picture"),
        (["env.id=Pendulum-v1", "env.kwargs=null", "env.type=envpool"], "env.type=envpool, it draws no pictures"),
    ],
)
def test_an_environment_that_cannot_draw_is_refused_before_there_is_a_run(settings, message):
    with pytest.raises(ConfigError, match=f"The browser teacher shows clips.*{message}"):
        taught("reward_model.teacher=browser", *settings)
    assert not Path("runs").exists()


@pytest.mark.parametrize("name", ["BitFlip", "LinearBandit", "Lock", "Navigation", "Quartile"])
def test_the_bundled_environments_draw_what_changes(name):
    env, pictures = getattr(bundled, name)(render_mode="rgb_array"), []
    env.action_space.seed(0)
    for seed in range(8):
        env.reset(seed=seed)
        pictures.append(env.render())
        env.step(env.action_space.sample())
        pictures.append(env.render())
    assert {(each.shape, each.dtype.name) for each in pictures} == {((*pictures[0].shape[:2], 3), "uint8")}
    assert len({each.tobytes() for each in pictures}) > 1
