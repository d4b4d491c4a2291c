"""What an offline run draws, learns, saves and refuses."""

import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from typer.testing import CliRunner

import treadle
from engine import ConfigError, Task, load_dataset
from engine.data.batch import to_arrays
from policies import BCPolicy, Loss, MARWILPolicy, build_policy
from policies.algorithms import BUILT_IN
from tests.offline.test_loading import CLEAN, ENV
from tests.policies.core.test_settings import keys
from tests.recordings import played, recorded_for, saved
from tests.resume.stopping import assert_stops_change_nothing, resume, small
from treadle.cli.commands import app
from treadle.config.algorithms import policy_class
from treadle.inference.saved import evaluate_run
from treadle.recipes.offline import offline


def td_loss(policy, batch):
    error = policy.model(batch.obs)[:, 0] - batch.reward - batch.discount * policy.target(batch.next_obs)[:, 0]
    return Loss((error.square() * batch.get("weight", 1)).mean(), priorities=error)


TD = build_policy("TD", trains_on="dataset", loss_fn=td_loss, after_init=lambda policy: policy.add_target())


def train(preset, *settings, **overrides):
    return treadle.train(preset, "run.env_steps=4", "run.compile=false", *settings, progress=False, **overrides)


def briefly_trained(preset, *settings, arrays=CLEAN, **overrides):
    """The policy and the last batch."""
    cfg = treadle.load_config(preset, "run.env_steps=3", *settings, **overrides)
    dataset = load_dataset(saved(arrays), ENV)
    with Task().start() as task:
        kind = policy_class(cfg)
        policy = kind(dataset.observation_space, dataset.action_space, cfg.policy, seed=0, compile=False)
        for stage in offline(cfg, policy, dataset):
            task.use(stage)
        task.run(max_step=3)
    return policy, to_arrays(task.ctx.train_data)


def drawn(*settings, **overrides):
    """Reward, discount and next observation, by observation."""
    batch = briefly_trained("marwil", "policy.discount_factor=0.5", *settings, **overrides)[1]
    columns = [batch[name].squeeze().tolist() for name in ("obs", "reward", "discount", "next_obs")]
    return [tuple(rest) for _, *rest in sorted(set(zip(*columns, strict=True)))]


def test_returns_survive_shuffling_and_only_a_time_limit_bootstraps():
    terminated, timed_out = [(3, 0, 3), (4, 0, 3), (4, 0, 3)], [(16, 0.25, 12), (16, 0.5, 12)]
    assert drawn() == [*terminated, *timed_out, (64, 0.25, 22), (64, 0.5, 22)]


def test_transitions_take_a_reward_model_and_then_n_steps():
    rows = drawn("policy.nstep=2", policy=TD, reward_model=lambda batch: torch.ones_like(batch.reward))
    assert rows[:5] == [(3.5, 0.25, 2), (5.5, 0, 3), (5, 0, 3), (17.5, 0.25, 12), (17, 0.5, 12)]


def test_priorities_steer_the_draws():
    batch = briefly_trained("marwil", "replay.prioritized=true", "replay.alpha=1", policy=TD)[1]
    assert (batch.reward == 64).mean() == pytest.approx(64 / 127, abs=0.1)
    assert batch.weight[batch.reward == 64].max() < batch.weight[batch.reward == 16].min()


def test_the_normaliser_has_the_datasets_statistics_however_many_updates_were_made():
    settings = ("policy.normalize={observations: true, rewards: true}", "policy.discount_factor=0.5")
    statistics = briefly_trained("marwil", *settings, arrays={key: each[:3] for key, each in CLEAN.items()})[0]
    found = {name.removeprefix("normalizer/"): each.item() for name, each in statistics.normalizer.statistics.items()}
    assert [found[f"obs/{name}"] for name in ("count", "mean", "variance")] == pytest.approx([3, 1, 2 / 3])
    assert found["returns/mean"] == pytest.approx((1 + 2.5 + 5.25) / 3)


def test_marwils_loss_by_hand():
    class ValueIsObservation(torch.nn.Linear):
        def value(self, obs):
            return obs[:, 0] + 0 * self.bias[0]

    model = ValueIsObservation(1, 2).requires_grad_(False)
    model.weight.zero_(), model.bias.zero_()
    cfg = {"learn": {"learning_rate": 0, "weight_cap": 3, "advantage_square_rate": 0.5}}
    policy = MARWILPolicy(ENV.observation_space, spaces.Discrete(2), cfg, model=model.requires_grad_(), seed=0)
    batch = {"obs": [[1.0], [2]], "action": [0, 1], "reward": [4.0, 1], "discount": [0.5, 0], "next_obs": [[8.0], [9]]}
    # Advantages 4 + 8 / 2 - 1 = 7 and 1 - 2 = -1, so c = 5. The weights are exp(1.4), capped, and exp(-0.2).
    weight = (3 + np.exp(-0.2)) / 2
    assert policy.learn_on_batch(batch)["loss"] == pytest.approx(weight * np.log(2) + 25 / 2)
    policy.learn_on_batch({**batch, "reward": [-2.0, 3]})  # both advantages are 1
    assert policy.coefs.advantage_square == (25 + 1) / 2


def test_bc_sees_an_action_on_its_boxs_scale_and_the_bound_is_finite():
    policy = BCPolicy(ENV.observation_space, spaces.Box(300, 500), {"learn": {"learning_rate": 0}}, seed=0)
    losses = [policy.learn_on_batch({"obs": [[0.0]], "action": [[action]]})["loss"] for action in (400.0, 450.0, 500.0)]
    assert np.subtract(losses, losses[0]) == pytest.approx([0, 0.5**2 / 2, 1 / 2], abs=1e-5)


CHANGES = {
    **{"discount_factor": 0.5, "normalize.observations": True, "normalize.rewards": True},
    **{"model.hidden_sizes": [3], "model.activation": "relu", "learn.learning_rate": 0.1, "learn.adam_epsilon": 0.1},
    **{"learn.grad_clip": 1e-3, "learn.batch_size": 5, "learn.beta": 0, "learn.weight_cap": 1},
    **{"model.norm": "layer", "model.init": "uniform", "model.critic_hidden_sizes": [5], "learn.optimizer.type": "sgd"},
    **{"learn.value_weight": 0, "learn.advantage_square": 100, "learn.advantage_square_rate": 1},
}


@pytest.mark.parametrize("preset", ["bc", "marwil"])
def test_each_setting_changes_what_is_learned(preset):
    def outcome(changes):
        return str([each.tolist() for each in briefly_trained(preset, policy=changes)[0].model.parameters()])

    shared_with_all = {"type", "model.type", "model.kwargs", "model.compile", "model.encoder"}
    plain, own = outcome({}), set(keys(BUILT_IN[preset][1])) - shared_with_all
    own -= {f"learn.optimizer.{name}" for name in ("betas", "eps", "weight_decay", "momentum", "alpha")}
    assert outcome({}) == plain
    assert [key for key in own if outcome({key: CHANGES[key]}) == plain] == []


@pytest.mark.parametrize(
    "settings",
    [
        *(f"bc {each}" for each in ("policy.discount_factor=0.5", "policy.normalize.rewards=true", "her.copies=1")),
        *(f"bc env.id=CartPole-v1 {each}" for each in ("env.num_envs=2", "env.info_keys=a", "run.collectors=1")),
        *(f"marwil {each}" for each in ("policy.collect.episodes=1", "policy.learn.warmup_steps=1", "policy.nstep=2")),
        *(f"marwil {each}" for each in ("replay.prioritized=true", "reward_model.type=rnd", "replay.size=9")),
        *(f"marwil {each}" for each in ("eval.episodes=1", "run.evaluators=1")),
        *(f"{preset} data.source=a.npz" for preset in ("ppo", "dqn", "lin-ucb")),
        "ppo env.id=null",
    ],
)
def test_a_setting_that_would_do_nothing_is_refused_by_name(settings):
    name = settings.split()[-1].partition("=")[0]
    with pytest.raises(ConfigError, match=rf"{name}\b|{name.rpartition('.')[0]}(:| would)"):
        treadle.load_config(*settings.split())


def test_without_an_environment_nothing_is_evaluated_and_bc_needs_no_rewards(capsys):
    file = saved(played(gym.make("CartPole-v1"), 3), rewards=None)
    result = treadle.train("bc", "run.env_steps=4", "run.compile=false", data=file)
    assert (result.env_steps, result.updates, result.eval_return) == (4, 4, None)
    assert "4 updates" in capsys.readouterr().err
    assert treadle.load(result.run_dir).act(np.zeros(4)) in (0, 1)
    with pytest.raises(ConfigError, match="--env ID"):
        evaluate_run(Path(result.run_dir), 1, None)
    assert evaluate_run(Path(result.run_dir), 1, None, env="CartPole-v1")["eval_return"] > 7
    with pytest.raises(ConfigError, match="The agent's observation_space"):
        evaluate_run(Path(result.run_dir), 1, None, env="Pendulum-v1")
    with pytest.raises(ConfigError, match="there is no `rewards`"):
        train("marwil", data=file)


def test_explain_draws_an_offline_preset_before_it_has_data():
    shown = CliRunner().invoke(app, ["explain", "marwil"], catch_exceptions=False).stdout
    assert ("updates, not evaluated" in shown, "dataset_sampler" in shown, "evaluator" in shown) == (True, True, False)


@pytest.mark.parametrize("period", [2, 3])
def test_schedules_and_targets_count_updates(period):
    settings = ("policy.learn.learning_rate=[[0, 1], [6, 0]]", f"policy.learn.target_period={period}")
    policy, _ = briefly_trained("marwil", *settings, policy=TD)
    assert (policy.updates, policy.coefs.learning_rate) == (3, 0.5)
    assert all(map(torch.equal, policy.target.parameters(), policy.model.parameters())) == (period == 3)


def test_priorities_n_steps_a_reward_model_and_statistics_resume_exactly():
    own = ("policy.nstep=3", "replay.prioritized=true", "reward_model.type=rnd", "policy.normalize.rewards=true")
    assert_stops_change_nothing("marwil", *small("marwil"), *own, "policy.learn.target_period=3", policy=TD)


def test_a_checkpoint_holds_no_data_and_notices_a_change_but_not_a_move(monkeypatch):
    arrays = {key: np.concatenate([values] * 20_000) for key, values in CLEAN.items()}
    folder = Path(train("bc", "policy.model.hidden_sizes=[]", data=saved(arrays)).run_dir)
    assert sum(file.stat().st_size for file in folder.glob("checkpoints/**/*")) < 100_000
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert resume(folder, "run.env_steps=5").updates == 5
    assert resume(folder, "run.env_steps=6", data=shutil.move("../data.npz", "moved.npz")).updates == 6
    arrays["actions"][-1] = 1
    saved(arrays, "moved.npz")
    with pytest.raises(ConfigError, match="moved.npz has changed since the run began"):
        resume(folder, "run.env_steps=7")


@pytest.mark.learning
@pytest.mark.parametrize("preset", ["bc", "marwil"])
def test_the_compiled_update_matches_the_eager_one_and_resumes(preset):
    settings = (*recorded_for(preset), "run.env_steps=30", "policy.learn.batch_size=20")
    runs = [train(preset, *settings, f"run.compile={mode}") for mode in ("true", "false")]
    torch.testing.assert_close(*(treadle.load(run.run_dir).policy.get_weights() for run in runs), atol=1e-4, rtol=0)
    assert_stops_change_nothing(preset, *small(preset), "run.compile=true")
