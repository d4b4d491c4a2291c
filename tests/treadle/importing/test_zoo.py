import math
from pathlib import Path

import pytest

import treadle
from engine import ConfigError
from engine.config.schedules import value_at
from engine.config.schema import setting
from treadle.assembly.pipeline import wired
from treadle.importing.zoo import import_block

PPO = """\
# Settings in the Zoo's form.
default: &usual
  policy: 'MlpPolicy'
  n_timesteps: !!float 2e4
  n_envs: 2
  n_steps: 16
  learning_rate: lin_5e-4
  clip_range: lin_0.3
  ent_coef: !!float 1e-3

Pendulum-v1:
  <<: *usual
  n_steps: 32
  normalize: "{'norm_obs': True, 'norm_reward': False}"
  frame_stack: 2
  policy_kwargs: "dict(log_std_init=-1,
                       ortho_init=False,
                       activation_fn=nn.GELU,
                       net_arch=dict(pi=[16], vf=[32, 32])
                  )"

atari:
  <<: *usual
  policy: CnnPolicy
  frame_stack: 4
  env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper:
        terminal_on_life_loss: False

Other-v0:
  gamma: 0.9
  gamma: 0.8
"""


def imported(text, algorithm, env_id, *overrides):
    Path("zoo.yml").write_bytes(text if isinstance(text, bytes) else text.encode())
    path, report = import_block(Path("zoo.yml"), [f"policy.type={algorithm}", f"env.id={env_id}", *overrides], None)
    return treadle.load_config(path), report, path


def block(env_id, *lines):
    return "\n  ".join([f"{env_id}:", "n_timesteps: 1000", *lines])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_block_with_anchors_tags_schedules_and_python_text(encoding):
    cfg, report, _ = imported(PPO.replace("\n", "\r\n").encode(encoding), "ppo", "Pendulum-v1")
    learn, model = cfg.policy.learn, cfg.policy.model
    assert (cfg.run.env_steps, cfg.env.num_envs, cfg.policy.collect.steps_per_env) == (20_000, 2, 32)
    assert [value_at(each, 10_000) for each in (learn.learning_rate, learn.clip_range)] == pytest.approx([2.5e-4, 0.15])
    assert (learn.entropy_weight, cfg.env.frame_stack, cfg.env.frame_padding) == (1e-3, 2, "zeros")
    assert (model.hidden_sizes, model.critic_hidden_sizes, model.activation) == ([16], [32, 32], "gelu")
    assert model.initial_std == pytest.approx(math.exp(-1) / 2, rel=1e-5)  # Pendulum's actions reach 2
    assert dict(cfg.policy.normalize) == {"observations": True, "rewards": False}
    assert not report.no_equivalent


def test_the_default_block_trains_and_its_schedules_follow_an_override():
    cfg, _, path = imported(PPO, "ppo", "CartPole-v1", "run.env_steps=64", "eval.episodes=1", "run.compile=false")
    assert cfg.policy.learn.learning_rate == [[0, 5e-4], [64, 0]]
    assert treadle.train(path, progress=False).env_steps == 64


def test_the_atari_block():
    pytest.importorskip("ale_py")
    pytest.importorskip("cv2")
    cfg, report, _ = imported(PPO, "ppo", "PongNoFrameskip-v4", "eval.num_envs=1")
    assert [each["kwargs"] for each in cfg.env.wrappers] == [
        {"terminal_on_life_loss": False},
        {"min_reward": -1, "max_reward": 1},
    ]
    assert (cfg.policy.model.encoder, cfg.policy.model.hidden_sizes, cfg.policy.normalize.rewards) == (
        "nature",
        [],
        False,
    )
    assert report.warnings == report.no_equivalent == []
    wired(cfg)


@pytest.mark.parametrize(
    ("algorithm", "lines", "expected"),
    [
        ("dqn", [], {"double": False, "dueling": False, "learn.updates_per_step": 0.25, "learn.target_period": 10_000}),
        ("dqn", ["exploration_fraction: 0.16"], {"explore.epsilon": [[0, 1], [160, 0.05]]}),
        ("dqn", ["train_freq: 16", "gradient_steps: 8", "n_envs: 2"], {"learn.updates_per_step": 0.25}),
        ("a2c", [], {"collect.steps_per_env": 5, "learn.optimizer.type": "rmsprop", "learn.entropy_weight": 0}),
        (
            "a2c",
            ["use_sde: True", "policy_kwargs: dict(ortho_init=False)"],
            {"type": "ppo-gsde", "learn.clip_range": None},
        ),
        ("ppo", ["policy_kwargs: {net_arch: [8], activation_fn: nn.ReLU}"], {"model.activation": "relu"}),
        ("ppo", ["n_steps: 8", "batch_size: 256", "max_grad_norm: .inf"], {"learn.grad_clip": None}),
        ("sac", ["ent_coef: 'auto_0.1'"], {"learn.temperature": 0.1, "auto_temperature": True}),
        ("sac", ["ent_coef: 0.2", "gradient_steps: -1"], {"learn.temperature": 0.2, "auto_temperature": False}),
        ("sac", ["use_sde: True", "train_freq: 8"], {"type": "sac-gsde", "noise_period": 8}),
        ("td3", ["train_freq: [1, 'episode']", "gradient_steps: -1"], {"collect.episodes": 1, "explore.sigma": 0}),
        ("td3", ["noise_type: normal", "noise_std: 0.3"], {"explore.sigma": 0.3, "model.hidden_sizes": [400, 300]}),
        (
            "ddpg",
            ["noise_type: ornstein-uhlenbeck", "noise_std: 0.5"],
            {"explore.sigma": 0.05, "explore.theta": 0.0015},
        ),
    ],
)
def test_each_algorithm_has_the_values_of_stable_baselines(algorithm, lines, expected):
    env_id = "CartPole-v1" if algorithm in ("dqn", "ppo") else "Pendulum-v1"
    cfg, report, _ = imported(block(env_id, *lines), algorithm, env_id)
    assert {key: setting(cfg.policy, key) for key in expected} == expected
    assert not report.no_equivalent
    wired(cfg)


def test_wrappers_in_their_older_and_their_vector_form():
    resize = "env_wrapper: [gym.wrappers.resize_observation.ResizeObservation: {shape: 64}]"
    stack = "vec_env_wrapper: [stable_baselines3.common.vec_env.VecFrameStack: {n_stack: 3}, my.VecOther]"
    cfg, report, _ = imported(block("Unknown-v0", resize, stack), "ppo", "Unknown-v0")
    assert cfg.env.wrappers == [{"type": "ResizeObservation", "kwargs": {"shape": [64, 64]}}]
    assert (cfg.env.frame_stack, report.no_equivalent) == (3, ["vec_env_wrapper: my.VecOther"])
    assert "cannot be built here" in report.warnings[0]


def test_her():
    her = "replay_buffer_kwargs: \"dict(goal_selection_strategy='final', n_sampled_goal=2)\""
    text = block(
        "BitFlip", "policy: MultiInputPolicy", "replay_buffer_class: HerReplayBuffer", her, "env_kwargs: {bits: 3}"
    )
    cfg, _, _ = imported(text, "dqn", "treadle.envs:BitFlip")
    assert (cfg.her.strategy, cfg.her.copies, cfg.env.kwargs) == ("final", 2, {"bits": 3})
    wired(cfg)


def test_what_has_no_equivalent_is_listed_and_never_run():
    lines = [
        "policy_kwargs: \"dict(activation_fn=open('mark', 'w'), extra=__import__('os').mkdir('mark'))\"",
        "env_wrapper: [rl_zoo3.wrappers.HistoryWrapper, os.mkdir, gymnasium.wrappers.FlattenObservation]",
        'callback: "one\\nseed: 5\\u2028seed: 6"',
    ]
    cfg, report, path = imported(block("CartPole-v1", *lines), "ppo", "CartPole-v1")
    names = ["env_wrapper", "env_wrapper", "policy_kwargs.activation_fn", "callback", "policy_kwargs.extra"]
    assert [entry.partition(":")[0] for entry in report.no_equivalent] == names
    assert all(f"# {line}\n" in path.read_text() for line in report.lines())
    assert (cfg.seed, [each["type"] for each in cfg.env.wrappers]) == (0, ["FlattenObservation"])
    assert not Path("mark").exists()


def test_the_config_that_the_zoo_saves_beside_a_model():
    text = "!!python/object/apply:collections.OrderedDict\n- - - gamma\n    - 0.5\n  - - n_timesteps\n    - 100.0\n"
    cfg, _, _ = imported(text, "ppo", "CartPole-v1")
    assert (cfg.policy.discount_factor, cfg.run.env_steps) == (0.5, 100)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (block("CartPole-v0"), "no block for CartPole-v1.*Did you mean 'CartPole-v0'"),
        (block("CartPole-v1", "learning_rate: exp_3e-4"), "learning_rate should be a number, or a schedule"),
        (block("CartPole-v1", "n_steps: 1.5"), "n_steps should be a whole number"),
        (block("CartPole-v1", "gamma: 2"), "discount_factor"),
        (block("CartPole-v1", "policy_kwargs: make()"), "policy_kwargs should be a mapping"),
        (block("CartPole-v1", "policy_kwargs: dict(net_arch=sizes())"), "net_arch should be a list"),
        (block("CartPole-v1", "gamma: !!python/object/apply:os.mkdir [mark]"), "has no tags"),
        (block("CartPole-v1", "gamma: [1"), "Cannot read zoo.yml"),
        ("CartPole-v1: {gamma: 0.9}", "n_timesteps"),
        ("CartPole-v1: &self {gamma: *self}", "should follow the whole"),
        ("CartPole-v1:", "should hold"),
        ("", "not an RL Zoo file"),
    ],
)
def test_a_faulty_file_is_refused(text, cause):
    with pytest.raises(ConfigError, match=cause):
        imported(text, "ppo", "CartPole-v1")
    assert [path.name for path in Path().iterdir()] == ["zoo.yml"]


def test_the_files_name_gives_the_algorithm_and_no_file_is_overwritten():
    (source := Path("dqn.yml")).write_text(text := block("CartPole-v1"))
    path, _ = import_block(source, ["env.id=CartPole-v1"], Path("new/mine.yaml"))
    assert treadle.load_config(path).policy.type == "dqn"
    with pytest.raises(ConfigError, match="exists already"):
        import_block(source, ["env.id=CartPole-v1"], source)
    assert source.read_text() == text
    with pytest.raises(ConfigError, match="policy.type=trpo cannot be imported"):
        import_block(source, ["env.id=CartPole-v1", "policy.type=trpo"], None)
