"""A model that Stable-Baselines3 saved acts as it did there, and learns on as it would have."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import treadle
from engine import ConfigError, checkpoint
from engine.data.batch import to_arrays, to_tensors
from tests.policies.batches import random_batch
from tests.treadle.importing.envs import Noise, naming
from treadle.envs import BitFlip
from treadle.importing.model import import_archive

sb3 = pytest.importorskip("stable_baselines3", reason="needs the extra `benchmark`")
vec_env = sb3.common.vec_env

SMALL = {"features_extractor_kwargs": {"features_dim": 16}}
BRIEF = ["eval.episodes=1", "run.compile=false"]


def trained(algorithm, env, policy="MlpPolicy", steps=16, network=None, **settings):
    if algorithm in ("PPO", "A2C"):
        usual = {"n_steps": 8, **({"batch_size": 8, "n_epochs": 1} if algorithm == "PPO" else {})}
    else:
        usual = {"buffer_size": 100, "batch_size": 8, "learning_starts": 8}
    network = {"net_arch": [8, 6]} if network is None else dict(network)
    return getattr(sb3, algorithm)(policy, env, policy_kwargs=network, seed=0, **usual | settings).learn(steps)


def stirred(model):
    """A new policy takes one action whatever it sees, and so would agree with a wrong import."""
    with torch.no_grad():
        for name, weight in model.policy.named_parameters():
            if "log_std" not in name:
                weight.normal_(0, 1.5 / weight[0].numel() ** 0.5 if weight.ndim > 1 else 0.02)
        if isinstance(model, sb3.DQN):
            obs = np.array([model.observation_space.sample() for _ in range(20)])
            model.q_net.q_net[-1].bias -= model.q_net(torch.tensor(obs)).mean(0)
    return model


def imported(model, *overrides, statistics=None):
    model.save("model.zip")
    return import_archive(Path("model.zip"), [*overrides, *BRIEF], Path("run"), statistics)[1]


def largest_difference(model, env, steps=60):
    """Over steps of `env`, where Treadle's agent gets what the innermost vector environment gives."""
    agent, inner, differences, actions = treadle.load("run"), env.unwrapped, [], []
    obs = env.reset()
    for _ in range(steps):
        raw = inner._obs_from_buf()
        own = agent.act({key: each[0] for key, each in raw.items()} if isinstance(raw, dict) else raw[0])
        action = model.predict(obs, deterministic=True)[0]
        differences.append(np.abs(own - action[0]).max())
        actions.append(action[0])
        obs, _, done, _ = env.step(action)
        if done[0]:
            agent.reset()
    assert len(np.unique(actions, axis=0)) > 1
    return max(differences)


def vector(*arguments):
    return vec_env.DummyVecEnv([lambda: Noise(*arguments)])


CNN, PARTS = {"policy": "CnnPolicy"}, {"policy": "MultiInputPolicy"}
CASES = {
    "ppo": ("PPO", "vector", "choice", {"network": {}}),
    "ppo-box": ("PPO", "vector", "arm", {"network": {"net_arch": {"pi": [8], "vf": [4, 4]}, "activation_fn": nn.ELU}}),
    "ppo-linear": ("PPO", "categories", "choices", {"network": {"net_arch": []}}),
    "ppo-gsde": ("PPO", "vector", "arm", {"use_sde": True, "network": {"full_std": False, "use_expln": True}}),
    "ppo-cnn": ("PPO", "colour", "arm", {**CNN, "network": SMALL}),
    "ppo-cnn-layers": ("PPO", "planes", "choices", {**CNN, "network": {**SMALL, "net_arch": [8]}}),
    "ppo-cnn-apart": ("PPO", "colour", "arm", {**CNN, "network": {**SMALL, "share_features_extractor": False}}),
    "ppo-floats": ("PPO", "floats", "arm", {**CNN, "network": {**SMALL, "normalize_images": False}}),
    "ppo-dict": ("PPO", "unsorted", "arm", PARTS),
    "a2c-bits": ("A2C", "category", "bits", {}),
    "a2c-flat-image": ("A2C", "tiny", "arm", {}),
    "a2c-board": ("A2C", "board", "arm", {}),
    "a2c-gsde": ("A2C", "vector", "arm", {"use_sde": True, "normalize_advantage": True}),
    "a2c-cnn": ("A2C", "planes", "arm", {**CNN, "network": SMALL}),
    "dqn": ("DQN", "vector", "choice", {}),
    "dqn-bytes": ("DQN", "bytes", "choice", {}),
    "dqn-cnn": ("DQN", "colour", "choice", {**CNN, "network": SMALL}),
    "sac": ("SAC", "vector", "arm", {"network": {"net_arch": {"pi": [8], "qf": [6]}, "n_critics": 3}}),
    "sac-gsde": ("SAC", "vector", "arm", {"use_sde": True, "ent_coef": 0.2}),
    "sac-cnn": ("SAC", "colour", "arm", {**CNN, "network": {**SMALL, "share_features_extractor": True}}),
    "td3": ("TD3", "vector", "arm", {"network": {"net_arch": [8], "activation_fn": nn.LeakyReLU}}),
    "td3-cnn": ("TD3", "planes", "arm", {**CNN, "network": SMALL}),
    "td3-camera": ("TD3", "camera", "arm", PARTS),
    "ddpg": ("DDPG", "vector", "arm", {}),
}


@pytest.mark.parametrize(("algorithm", "sees", "acts", "settings"), CASES.values(), ids=CASES)
def test_it_gives_the_same_actions_and_trains_on(algorithm, sees, acts, settings):
    model = stirred(trained(algorithm, vector(sees, acts), **settings))
    report = imported(model, *naming(sees, acts))
    assert not report.warnings
    assert ("starts anew" in str(report.notes)) == (algorithm == "SAC" and sees == "colour")
    assert largest_difference(model, vector(sees, acts)) < 1e-4
    warmup = [] if algorithm in ("PPO", "A2C") else ["policy.learn.warmup_steps=8"]
    assert treadle.train(None, "run.env_steps=16", *warmup, resume="run", progress=False).updates > 0


def restored():
    policy = treadle.load("run").policy
    policy.load_state_dict(checkpoint.load(checkpoint.latest(Path("run")))["parts"]["policy"])
    return policy


@pytest.mark.parametrize("case", ["ppo-box", "ppo-gsde", "ppo-cnn", "ppo-cnn-apart", "ppo-cnn-layers", "a2c-bits"])
def test_values_and_probabilities_are_the_models(case):
    algorithm, sees, acts, settings = CASES[case]
    model = stirred(trained(algorithm, vector(sees, acts), **settings))
    imported(model, *naming(sees, acts))
    policy = treadle.load("run").policy
    obs, actions = (
        np.array([space.sample() for _ in range(8)]) for space in (policy.observation_space, policy.action_space)
    )
    value, log_prob, _ = model.policy.evaluate_actions(
        model.policy.obs_to_tensor(obs)[0], torch.tensor(actions).float()
    )
    own = torch.tensor(obs)
    torch.testing.assert_close(policy.model.value(own), value[:, 0], atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(policy.distribution(own).log_prob(torch.tensor(actions)), log_prob, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("algorithm", ["DQN", "TD3", "DDPG", "SAC", "A2C"])
def test_the_next_update_is_the_one_that_the_model_would_make(algorithm):
    """That takes the critics, the targets, the temperature, the hyperparameters and the optimisers' moments."""
    acts = "choice" if algorithm in ("DQN", "A2C") else "arm"
    settings = {"policy_delay": 1} if algorithm == "TD3" else {}
    model = trained(algorithm, vector("vector", acts), steps=40, learning_rate=0.01, **settings)
    imported(model, *naming("vector", acts))
    policy = restored()
    before, batch = policy.get_weights(), to_arrays(random_batch(policy, 8, 0))
    batch.pop("weight", None)
    batch["discount"] = np.float32(0.99 * ~batch.terminated)
    rows, samples = to_tensors(batch), sb3.common.type_aliases
    torch.manual_seed(0)
    noise = {"SAC": ["normal", "next_normal"], "TD3": ["next_normal"], "DDPG": ["next_normal"]}.get(algorithm, [])
    policy.learn_on_batch({**batch, **{name: torch.randn(8, 2) for name in noise}})
    torch.manual_seed(0)
    if algorithm == "A2C":
        names = ("obs", "action", "reward", "reward", "advantage", "value_target")
        model.rollout_buffer.get = lambda **_: [samples.RolloutBufferSamples(*(rows[name] for name in names))]
        model.train()
    else:
        action = rows.action[:, None] if acts == "choice" else torch.as_tensor(model.policy.scale_action(batch.action))
        columns = rows.obs, action, rows.next_obs, rows.terminated.float()[:, None], rows.reward[:, None]
        model.replay_buffer.sample = lambda *_, **__: samples.ReplayBufferSamples(*columns)
        model.train(1, 8)
    Path("run").rename("before")
    imported(model, *naming("vector", acts))
    expected, reached = treadle.load("run").policy.get_weights(), policy.get_weights()
    assert max((expected[name] - before[name]).abs().max() for name in before) > 1e-3
    torch.testing.assert_close(reached, expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("sees", "settings"), [("vector", {}), ("colour", {**CNN, "network": SMALL}), ("camera", PARTS)]
)
def test_a_stack_of_frames_is_found_and_starts_with_zeros(sees, settings):
    model = stirred(trained("PPO", vec_env.VecFrameStack(vector(sees, "arm"), 3), **settings))
    assert not imported(model, *naming(sees, "arm")).warnings
    assert largest_difference(model, vec_env.VecFrameStack(vector(sees, "arm"), 3)) < 1e-4


def test_action_masks_stay_ignored():
    model = stirred(trained("DQN", vector()))
    imported(model, "env.id=tests.treadle.importing.envs:Masked")
    assert largest_difference(model, vector()) == 0


def test_vecnormalize_is_asked_for_and_then_applied():
    env = vec_env.VecNormalize(vector("vector", "arm"), epsilon=0.1)
    model = stirred(trained("PPO", env))
    env.training = False
    (warning,) = imported(model, *naming("vector", "arm")).warnings
    assert largest_difference(model, env) > 0.1
    Path("run").rename("raw")
    exec(warning.split("`")[3], {"numpy": np, "env": env})  # the line that it tells the user to run
    assert not imported(model, *naming("vector", "arm"), statistics=Path("stats.npz")).warnings
    assert largest_difference(model, env) < 1e-4
    scaled = treadle.load("run").policy.normalizer.normalized({"reward": torch.ones(1)})["reward"]
    assert scaled.item() == pytest.approx(env.ret_rms.var**-0.5)


def test_atari_has_the_same_frames_lives_and_actions():
    pytest.importorskip("cv2")
    gym.register_envs(pytest.importorskip("ale_py"))
    from stable_baselines3.common.atari_wrappers import AtariWrapper

    from treadle.importing.atari import AtariFrames

    theirs, ours = (wrap(gym.make("BreakoutNoFrameskip-v4")) for wrap in (AtariWrapper, AtariFrames))
    np.testing.assert_array_equal(ours.reset(seed=0)[0], theirs.reset(seed=0)[0])
    lives = 0
    for action in np.random.default_rng(0).integers(4, size=300):
        (own, _, ended, *_), (other, _, done, *_) = ours.step(action), theirs.step(action)
        assert ended == done
        if done:
            own, other, lives = ours.reset()[0], theirs.reset()[0], lives + 1
        np.testing.assert_array_equal(own, other)
    assert lives > 5

    env = vec_env.VecFrameStack(vec_env.DummyVecEnv([lambda: theirs]), 4)
    model = stirred(trained("PPO", env, "CnnPolicy", network=SMALL))
    imported(model, "env.id=BreakoutNoFrameskip-v4")
    policy, obs = treadle.load("run").policy, env.reset()
    expected = model.policy.get_distribution(model.policy.obs_to_tensor(obs)[0]).distribution.probs
    torch.testing.assert_close(policy.distribution(torch.tensor(obs).movedim(-1, 1)[..., None]).probs(), expected)


def test_schedules_and_exploration_go_on_from_where_they_were():
    rate = sb3.common.utils.LinearSchedule(1e-3, 0, 1)
    settings = {"train_freq": 8, "gradient_steps": 2, "exploration_final_eps": 0.07, "learning_rate": rate}
    her = {"replay_buffer_class": sb3.HerReplayBuffer, "replay_buffer_kwargs": {"n_sampled_goal": 2}}
    model = trained("DQN", BitFlip(4), "MultiInputPolicy", 64, **settings, **her)
    imported(model, "env.id=treadle.envs:BitFlip", "env.kwargs.bits=4")
    assert treadle.load_config("run/config.yaml").policy.learn.warmup_steps == 1000
    cfg = treadle.load_config("run/config.yaml")
    assert (cfg.policy.collect.steps_per_env, cfg.policy.learn.updates_per_step) == (8, 0.25)
    assert (cfg.policy.learn.learning_rate, cfg.policy.explore.epsilon, cfg.her.copies) == (1e-4, 0.07, 2)


@pytest.mark.parametrize("envs", [1, 2])
def test_action_noise_is_carried_over(envs):
    noise = sb3.common.noise.OrnsteinUhlenbeckActionNoise(np.zeros(2), np.full(2, 0.5))
    env = vec_env.DummyVecEnv([lambda: Noise("vector", "arm")] * envs)
    imported(trained("TD3", env, action_noise=noise), *naming("vector", "arm"))
    explore = treadle.load_config("run/config.yaml").policy.explore
    assert (explore.sigma, explore.theta, explore.random_steps) == (0.05, 0.0015, 0)


@pytest.mark.parametrize("name", ["TRPO", "TQC", "QRDQN", "RecurrentPPO"])
def test_sb3_contrib_is_refused(name):
    algorithm = getattr(pytest.importorskip("sb3_contrib"), name)
    acts = "arm" if name == "TQC" else "choice"
    model = algorithm("MlpLstmPolicy" if name == "RecurrentPPO" else "MlpPolicy", vector("vector", acts))
    with pytest.raises(ConfigError, match="sb3-contrib"):
        imported(model, *naming("vector", acts))
