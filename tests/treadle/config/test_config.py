import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from engine import ConfigError
from engine.config import yaml_text
from engine.config.documents import to_yaml
from treadle import load_config
from treadle.config.presets import presets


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
        ("ppo", "reward_model.weight=2", "reward_model.weight would have no effect"),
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
        ("ppo", "seed=[", "Cannot read the value '\\[' of seed"),
        ("ppo", "env.num_env=2", "env.num_env: no such setting. Did you mean 'num_envs'"),
        ("ppo", "env.wrappers=[{type: A, kwarg: {}}]", "env.wrappers.0.kwarg: no such setting. Did you mean 'kwargs'"),
        ("ppo", "policy.learning_rate=1", "Did you mean 'policy.learn.learning_rate'"),
        ("ppo", "run.num_envs=2", "run.num_envs: no such setting. Did you mean 'env.num_envs'"),
        ("ppo", "env.frame_stack=0", "env.frame_stack: should be greater than or equal to 1"),
        ("ppo", "env.info_keys=[1]", "env.info_keys.0: should be a valid string"),
        ("ppo", "env.subprocess=maybe", "env.subprocess: should be a valid boolean"),
        ("ppo", "policy.discount_factor=1.5", "policy.discount_factor: should be less than or equal to 1"),
        ("ppo", "policy.learn.learning_rate=.nan", "should be 0 or more"),
        ("ppo", "run.name=a #1", "for a comment"),
        ("ppo", "run={name: a, name: b}", "duplicate key 'name'"),
        ("ppo", "extends=dqn", "extends belongs in a file"),
    ],
)
def test_a_mistake_names_its_key(preset, assignment, message):
    with pytest.raises(ConfigError, match=message):
        load_config(preset, assignment)


def from_text(text, *assignments, name="config.yaml"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_config(name, *assignments)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nseed: 2", "config.yaml, line 2: duplicate key 'seed', first given on line 1"),
        ("env: {kwargs: {1: a, 01: b}}", "duplicate key '01'"),
        ("env: {wrappers: [{type: A, type: B}]}", "duplicate key 'type'"),
        ("run.name: a\nrun: {name: b}", "config.yaml: duplicate key 'run.name'"),
        ("policy: {learn: {epochs: 1}, learn.epochs: 1}", "duplicate key 'policy.learn.epochs'"),
        ("env: {kwargs: {g: 1}}\nenv.kwargs.g: 2", "duplicate key 'env.kwargs.g'"),
        ("env: Acrobot-v1\nenv.num_envs: 2", "duplicate key 'env'"),
        ("a: [", "Cannot read config.yaml, line 2"),
        ("run:\n\tname: a", "line 2.*not tabs"),
        ("seed: 1\n---\nseed: 2", "single document"),
        (b"# caf\xe9\nseed: 1", "Save it as UTF-8"),
        ("seed:\xa01\nrun: {}", "no-break spaces"),
        ("```yaml\nseed: 1\n```", "Take out the ``` lines"),
        ("- 1", "not a list"),
        ("seed:1", "is a space missing"),
        ("", "policy.type is not"),
        ("policy: {tpye: ppo}", "policy.tpye: no such setting. Did you mean 'type'"),
        ("extend: ppo", "Did you mean 'extends'"),
        ("extends: pop", "In config.yaml: extends: There is no preset or file 'pop'. Did you mean 'ppo'"),
        ("extends: [ppo, dqn]", "one preset or file"),
        ("extends: ./config.yaml", "goes in a circle"),
        ("seed: !!python/object/apply:os.getpid []", "line 1: a config has no tags"),
        ("run: !include other.yaml", "'!include' is one"),
    ],
)
def test_a_faulty_file_is_named(text, message):
    with pytest.raises(ConfigError, match=message):
        from_text(text)


@pytest.mark.parametrize("key", ["gamam", "policy.gamam", "policy.learn.gamam", "policy.discount_facter"])
def test_a_misspelt_key_at_any_depth_gets_its_path_and_a_suggestion(key):
    nested = "".join(f"{'  ' * depth}{part}:\n" for depth, part in enumerate(key.split("."))).rstrip() + " 0.9"
    for load in (
        lambda: load_config("ppo", f"{key}=0.9"),
        lambda: load_config("ppo", **{key: 0.9}),
        lambda: from_text(f"extends: ppo\n{nested}"),
    ):
        with pytest.raises(ConfigError, match=rf"^{key}: no such setting. Did you mean '(policy.)?discount_factor'"):
            load()


AS_WRITTEN = {
    **{"1e-3": 0.001, "1E6": 1_000_000, "2.5e3": 2500.0, "100_000": 100_000, "-.5": -0.5, "010": 10, "0x1F": 31},
    **{"1e30": 1e30, ".inf": float("inf"), "false": False, "no": False, "null": None, "0": 0, "'1e3'": "1e3"},
    **{text: text for text in ("1:30", "2024-01-01", "1_", "${oc.env:HOME}", "${seed}", "${", "???", "=", "é\\${x}")},
    **{f"'{text}'": text for text in ("!!python/name:os.getpid", "*a", "010", "-.5", "null", "<<", "a #b")},
}


@pytest.mark.parametrize(("text", "value"), AS_WRITTEN.items())
def test_a_value_is_what_was_written_and_stays_so_when_saved(text, value):
    by_file = from_text(f"extends: ppo\nenv:\n  kwargs:\n    x: {text}\n")
    for cfg in (by_file, load_config("ppo", f"env.kwargs.x={text}"), from_text(to_yaml(by_file))):
        assert (cfg.env.kwargs["x"], type(cfg.env.kwargs["x"])) == (value, type(value))


@settings(deadline=None, suppress_health_check=[HealthCheck.too_slow])
@given(st.dictionaries(st.text() | st.integers(), st.text("0123456789eExX_+-.: ${}?") | st.floats(allow_nan=False)))
def test_any_data_reads_back_as_it_was_saved(data):
    assert yaml_text.parse(to_yaml(data).encode(), "saved") == data


def test_a_file_extends_presets_and_files_beside_it():
    base = "extends: ppo-rnd-lock\nseed: 3\nreward_model: none\npolicy: {learn: {epochs: 7}}"
    from_text(base, name="più/base é.yaml")
    cfg = from_text("extends: base é.yaml\nseed: 0\nenv: {num_envs: 3}", "env.num_envs=5", name="più/mine.yaml")
    changes = ["reward_model=none", "policy.learn.epochs=7", "env.num_envs=5", "run.name=mine"]
    assert cfg == load_config("ppo-rnd-lock", *changes)


def test_a_circle_or_an_endless_chain_of_files_is_refused():
    for number in range(20):
        Path(f"{number}.yaml").write_text(f"extends: {number + 1}.yaml")
    Path("20.yaml").write_text("extends: 18.yaml")
    with pytest.raises(ConfigError, match="circle: 18.yaml -> 19.yaml -> 20.yaml -> 18.yaml"):
        load_config("18.yaml")
    with pytest.raises(ConfigError, match="over 16 files"):
        load_config("0.yaml")


def test_anchors_and_merges_work_and_may_override():
    text = "extends: ppo\nenv:\n  kwargs:\n    a: &a {x: 1, y: 2}\n    b: &b {<<: *a, y: 3}\n    c: {<<: *b}"
    assert from_text(text).env.kwargs["c"] == {"x": 1, "y": 3}


def test_a_name_for_a_group_goes_with_its_other_settings():
    for cfg in (
        load_config("ppo", "env=Acrobot-v1", "env.num_envs=3"),
        load_config("ppo", "env.num_envs=3", "env=Acrobot-v1"),
        load_config("ppo", env="Acrobot-v1", **{"env.num_envs": 3}),
    ):
        assert (cfg.env.id, cfg.env.num_envs) == ("Acrobot-v1", 3)


def doubling(form):
    return "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {form % (n, n)}\n" for n in range(30))


PAST_THE_LIMITS = {
    "size": ("#" * 1_000_001, "over 1,000,000 bytes"),
    "brackets": ("a: " + "[" * 32 + "]" * 32, "over 32 levels"),
    "endless brackets": ("a: " + "[" * 900_000, "nest(ed|ing)"),
    "dots": ("? " + "a." * 100_000 + "a\n: 1", "over 32 levels"),
    "nested aliases": ("a0: &a0 1\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(40)), "over 32 levels"),
    "values": ("a: [" + "1," * 400_000 + "]", "over 50,000 values"),
    "aliases": (doubling("[*a%d, *a%d]"), "over 50,000 values"),
    "merges": (doubling("{<<: [*a%d, *a%d]}"), "over 50,000 values"),
    "long aliases": ("a: &a " + "x" * 500_000 + "\nb: [" + "*a," * 40_000 + "]", "over 1,000,000 bytes"),
    "itself": ("a: &a [*a]", "should follow the whole of &a"),
    "digits": ("seed: " + "9" * 900_000, "digits"),
}


@pytest.mark.parametrize(("text", "message"), PAST_THE_LIMITS.values(), ids=PAST_THE_LIMITS)
def test_a_config_past_the_limits_is_refused_quickly(text, message):
    start = time.process_time()
    with pytest.raises(ConfigError, match=message):
        from_text(text)
    assert time.process_time() - start < 2


def test_what_a_run_could_not_read_back_is_refused_from_python():
    endless = []
    endless.append(endless)
    for value, message in [(np.zeros(50_000), "over 50,000 values"), (endless, "over 32 levels")]:
        with pytest.raises(ConfigError, match=message):
            load_config("ppo", env={"kwargs": {"data": value}})


def test_reading_a_config_and_refusing_one_need_no_torch():
    Path("mine.yaml").write_text("extends: dqn\nenv: {wrappers: [nowhere:Wrapper], type: envpool}")
    script = (
        "import sys, treadle\n"
        "treadle.load_config('mine.yaml')\n"
        "try: treadle.load_config('mine.yaml', 'gamma=1')\n"
        "except ValueError: print({'torch', 'gymnasium', 'envpool'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "set()\n"
