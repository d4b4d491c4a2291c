import pytest

from engine import ConfigError
from engine.config.documents import to_yaml
from treadle import load_config
from treadle.presets import presets


@pytest.mark.parametrize("preset", presets())
def test_a_resolved_config_loads_as_itself(preset, tmp_path):
    cfg = load_config(preset)
    (tmp_path / "saved.yaml").write_text(to_yaml(cfg))
    assert load_config("saved.yaml") == cfg


def test_texts_keywords_and_dotted_keywords_mean_the_same():
    by_text = load_config("dqn", "policy.learn.learning_rate=1e-2", "run.env_steps=1e6", "policy.double=false")
    by_keyword = load_config("dqn", policy={"learn.learning_rate": 0.01, "double": False}, **{"run.env_steps": 10**6})
    assert by_text == by_keyword
    assert (by_text.policy.learn.learning_rate, by_text.policy.nstep, type(by_text.run.env_steps)) == (0.01, 3, int)


def test_a_file_as_people_save_it(tmp_path):
    text = "\ufeff# é\r\npolicy:\r\n  type: dqn\r\n  learn.learning_rate: '3e-4'\r\nrun: {env_steps: 10_000}\r\n"
    (tmp_path / "my é.yaml").write_bytes((text + "env:\r\n  kwargs: {items: 1e3, a.b: '${x}'}\r\n").encode())
    cfg = load_config("my é.yaml")
    assert (cfg.policy.learn.learning_rate, cfg.run.env_steps, cfg.run.name) == (3e-4, 10_000, "my é")
    assert dict(cfg.env.kwargs.items()) == {"items": 1000.0, "a.b": "${x}"}


def test_a_share_of_the_run_becomes_steps():
    cfg = load_config("dqn", "policy.explore.epsilon=[[0, 1], [25%, 0]]", "run.env_steps=400")
    assert cfg.policy.explore.epsilon == [[0, 1], [100, 0]]


def test_swapping_the_reward_model_changes_nothing_else(tmp_path):
    tuned = load_config("ppo-rnd-lock", "reward_model.features=8")
    (tmp_path / "tuned.yaml").write_text(to_yaml(tuned))
    for kind in ("none", "mine:bonus"):
        swapped = load_config("tuned.yaml", f"reward_model.type={kind}")
        assert swapped.reward_model.type == kind
        assert {**swapped, "reward_model": None} == {**tuned, "reward_model": None}


@pytest.mark.parametrize(
    ("preset", "assignment", "message"),
    [
        ("ppo-cartpol", "seed=0", "no preset or file 'ppo-cartpol'. Did you mean 'ppo-cartpole'"),
        ("ppo", "sed=1", "sed: no such setting. Did you mean 'seed'"),
        ("ppo", "policy.learn.epoch=1", "policy.learn.epoch: no such setting. Did you mean 'epochs'"),
        ("ppo", "policy.bonus_head.env_wait=1", "Did you mean 'env_weight'"),
        ("ppo", "policy.nstep=3", "policy.nstep: no such setting"),
        ("ppo", "replay.size=10", "ppo trains on fresh data and has no replay"),
        ("ppo", "her.strategy=final", "her: ppo trains on fresh data"),
        ("ppo", "reward_model.weight=2", "reward_model.weight: no such setting"),
        ("ppo", "reward_model.type=rdn", "unknown model 'rdn'. Did you mean 'rnd'"),
        ("ppo", "policy.type=PPO", "Did you mean 'ppo'"),
        ("ppo", "policy.type=os:getcwd", "not a policy class"),
        ("ppo", "run.env_steps=2.5", "run.env_steps: should be a valid integer"),
        ("ppo", "run.env_steps=true", "run.env_steps: should be a number"),
        ("ppo", "run.compile=maybe", "auto, true or false"),
        ("ppo", "run=3", "run: should be a group"),
        ("ppo", "policy.learn.learning_rate=fast", "learning_rate: should be a number.*'fast'"),
        ("ppo", "policy.learn.learning_rate=[[9, 1], [0, 1]]", "in order"),
        ("dqn", "policy.explore.epsilon=2", "between 0 and 1"),
        ("dqn", "replay.alpha=0.5", "no effect unless replay.prioritized=true"),
        ("ppo", "seed", "should be key=value"),
        ("ppo", "seed=[", "cannot read the value"),
    ],
)
def test_a_mistake_names_its_key(preset, assignment, message):
    with pytest.raises(ConfigError, match=message):
        load_config(preset, assignment)


@pytest.mark.parametrize(
    ("text", "message"),
    [("seed: 1\nseed: 2", "duplicate key"), ("a: [", "Cannot read"), ("- 1", "not a list"), ("", "policy.type is not")],
)
def test_a_faulty_file_is_named(tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        load_config("bad.yaml")
