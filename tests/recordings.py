"""Small datasets, written as users write them."""

import gymnasium as gym
import numpy as np

from engine.seeding import derive_seed
from treadle import load_config
from treadle.config import load as config

KEYS = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")


def played(env, episodes, act=None, seed=0):
    """Arrays by D4RL's keys. `act(obs)` is by default a uniform draw."""
    steps = []
    env.action_space.seed(derive_seed(seed, "actions"))  # with one seed, actions would repeat what the env draws
    for episode in range(episodes):
        obs, ended = env.reset(seed=None if episode else seed)[0], False
        while not ended:
            action = env.action_space.sample() if act is None else act(obs)
            next_obs, reward, terminated, truncated, _ = env.step(action)
            steps.append((obs, action, reward, next_obs, terminated, truncated))
            obs, ended = next_obs, terminated or truncated
    return dict(zip(KEYS, map(np.array, zip(*steps, strict=True)), strict=True))


def saved(arrays, name="data.npz", **changes):
    """The file's name. A change to None leaves that key out."""
    with open(name, "wb") as file:  # noqa: PTH123
        np.savez(file, **{key: value for key, value in {**arrays, **changes}.items() if value is not None})
    return name


def is_offline(preset):
    return config.is_offline(load_config(preset))


def steps_for(preset):
    """Enough for some updates: past any warm-up, or few where every step is one."""
    cfg = load_config(preset)
    if is_offline(preset):
        return 20
    return (
        200 if "agents" in cfg or plays_from_pixels(preset) else 1200 if cfg.policy.learn and preset != "maml" else 120
    )


def recorded_for(preset):
    """Settings that give an offline preset some random play to train on, and that environment to evaluate in."""
    env_id = load_config(preset).env.id or ("Pendulum-v1" if preset == "td3-bc" else "CartPole-v1")
    return [f"data.source={saved(played(gym.make(env_id), 3))}", f"env.id={env_id}"]


def demonstrations_for(preset):
    return recorded_for(preset) if "data" in load_config(preset) else []


def few_updates(preset):
    """Settings that leave a replay algorithm only the end of `steps_for` to train in."""
    late = ["policy.learn.warmup_steps=1160"] * ("warmup_steps" in (load_config(preset).policy.learn or {}))
    return [*late, *cheap_enhancer(preset)]


def cheap_enhancer(preset):
    """Settings under which an enhancer's own model takes no time."""
    mbpo = ["mbpo.model.max_updates=3", "mbpo.rollouts=20", "mbpo.refit_every=50", "mbpo.rollout_length=2"]
    own = {"td3-vae": ["policy.vae.pretrain_updates=5"], "mbpo": [*mbpo, "policy.learn.updates_per_step=0.15"]}
    narrow = ["policy.model.hidden_sizes=[8]", "policy.model.critic_hidden_sizes=[8]"]
    narrow += ["policy.learn.updates_per_step=0.15", "policy.collect.steps_per_env=13"]
    own |= {f"{name}{task}": narrow for name in ("tqc", "crossq") for task in ("", "-pendulum")}
    own |= {name: [*narrow, "policy.learn.actor_period=2"] for name in ("droq", "droq-pendulum", "rlpd")}
    own |= {"simba": narrow, "td7": [*narrow, "policy.model.embedding_size=8"]}
    # EnvPool's episodes cannot be played again, and DM Control's spaces reach beyond single precision.
    pendulum = ["env.type=gymnasium", "env.id=Pendulum-v1"]
    own |= {f"{name}-dmc": [*own.get(name, narrow), *pendulum] for name in ("sac", "td7", "simba")}
    own["maml"] = ["env.num_envs=2", "env.kwargs.steps=5", "policy.collect.tasks=2", "policy.collect.episodes=2"]
    own["mb-mpo"] = ["mb_mpo.model.max_updates=3", "mb_mpo.model.members=2", "mb_mpo.rollouts=3", "mb_mpo.horizon=4"]
    own["mb-mpo"] += ["policy.learn.updates_per_step=0.04", "policy.learn.epochs=2"]
    return own.get(preset, []) + few_agents(preset) + few_pixels(preset)


def plays_from_pixels(preset):
    return preset.endswith(("-atari", "-minatar"))


def few_pixels(preset):
    """A tiny game in place of Atari's, which are slow and cannot resume in mid-episode, and of MinAtar's."""
    if not plays_from_pixels(preset):
        return []
    small = ["env.type=gymnasium", "env.id=tests.learning.tasks:ImageRecall", "env.kwargs=null", "env.num_envs=2"]
    small += [f"run.env_steps={steps_for(preset)}", "policy.collect.steps_per_env=13"]
    small += ["policy.model.encoder={type: minatar, kwargs: {channels: 2, features: 4}}"]
    replays = ["policy.learn.warmup_steps=100", "policy.learn.updates_per_step=0.15"]
    return small + (replays if "replay" in load_config(preset) else ["policy.learn.epochs=1"])


def few_agents(preset):
    """Settings under which a multi-agent preset takes no time."""
    cfg = load_config(preset)
    if "agents" not in cfg:
        return []
    games = {"mpe2.simple_spread_v4": "{N: 2, max_cycles: 9}", "treadle.games.commons": "{agents: 2, steps: 9}"}
    games["treadle.games.foraging"] = "{agents: 2, foods: 4, size: 3}"
    small = [f"run.env_steps={steps_for(preset)}", "env.num_envs=2", "policy.collect.steps_per_env=13"]
    small += [f"env.kwargs={games[cfg.env.id]}"] if cfg.env.id in games else []
    small += ["policy.learn.epochs=1", "policy.learn.batch_size=40"] * ("epochs" in cfg.policy.learn)
    small += ["policy.learn.warmup_steps=120"] * ("replay" in cfg)
    small += ["agents.mapping=shared", "policy.influence.memory_size=4"] * ("influence" in cfg.policy)
    return small + ["policy.model.memory_size=4"] * (cfg.policy.model.get("memory") == "lstm")
