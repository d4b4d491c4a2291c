"""From Stable-Baselines3's hyperparameters to Treadle's settings. Each default here is Stable-Baselines3's."""

import math

from treadle.importing.arguments import Arguments, Settings, as_number
from treadle.importing.literals import class_name, literal

ON_POLICY = ("ppo", "a2c")
LEARNING_RATES = {"ppo": 3e-4, "a2c": 7e-4, "dqn": 1e-4, "sac": 3e-4, "td3": 1e-3, "ddpg": 1e-3}
CLIP_RANGE = 0.2

_OPTIMIZERS = {"Adam": "adam", "AdamW": "adamw", "RAdam": "radam", "RMSprop": "rmsprop", "SGD": "sgd"}
_OPTIMIZER_KEYS = {"rmsprop": ("eps", "alpha", "momentum"), "sgd": ("momentum",)}
_OU_THETA, _OU_SECONDS = 0.15, 0.01  # Treadle's noise takes steps of 1


def learning_settings(algorithm: str, given: Arguments) -> Settings:
    envs = given.count("n_envs", 1)
    settings: Settings = {
        "env.num_envs": envs,
        "policy.type": algorithm,
        "policy.discount_factor": given.number("gamma", 0.99),
        "policy.learn.learning_rate": _scheduled(given, "learning_rate", LEARNING_RATES[algorithm]),
    }
    settings |= _on_policy(algorithm, given) if algorithm in ON_POLICY else _off_policy(algorithm, given, envs)
    settings |= _optimizer(algorithm, given)
    if algorithm in (*ON_POLICY, "sac") and given.flag("use_sde", False):
        settings |= _gsde(algorithm, given, settings)
    else:
        given.only("use_sde", False)
        given.get("sde_sample_freq")  # Stable-Baselines3 ignores it too
        if algorithm == "a2c":
            given.only("normalize_advantage", False, "a2c takes advantages as they are")
    return settings


def _scheduled(given: Arguments, name: str, default: float) -> object:
    """`lin_X` falls from X to 0 over the run."""
    value = given.get(name, default)
    falls = isinstance(value, str) and value.startswith("lin_")
    if (number := as_number(str(value).removeprefix("lin_") if falls else value)) is None:
        raise given.wrong(name, "a number, or a schedule such as lin_3e-4")
    return [[0, number], ["100%", 0.0]] if falls else number


def _grad_clip(given: Arguments, default: float) -> float | None:
    return None if given.get("max_grad_norm") == math.inf else given.number("max_grad_norm", default)


def _on_policy(algorithm: str, given: Arguments) -> Settings:
    is_ppo = algorithm == "ppo"
    settings: Settings = {
        "policy.gae_lambda": given.number("gae_lambda", 0.95 if is_ppo else 1.0),
        "policy.collect.steps_per_env": given.count("n_steps", 2048 if is_ppo else 5),
        "policy.learn.entropy_weight": given.number("ent_coef", 0.0),
        "policy.learn.value_weight": given.number("vf_coef", 0.5),
        "policy.learn.grad_clip": _grad_clip(given, 0.5),
    }
    if not is_ppo:
        return settings
    value_clip = None if given.get("clip_range_vf") is None else _scheduled(given, "clip_range_vf", 0)
    if isinstance(value_clip, list):
        value_clip = value_clip[0][1]
        given.lacks("clip_range_vf", f"policy.learn.value_clip takes no schedule, so it stays at {value_clip:g}")
    if (target_kl := given.optional_number("target_kl")) is not None:
        given.report.notes.append("target_kl is checked after each epoch, and at 1.5 times its value, as written here.")
    return settings | {
        "policy.learn.batch_size": given.count("batch_size", 64),
        "policy.learn.epochs": given.count("n_epochs", 10),
        "policy.learn.clip_range": _scheduled(given, "clip_range", CLIP_RANGE),
        "policy.learn.value_clip": value_clip,
        "policy.learn.standardize_advantages": given.flag("normalize_advantage", True),
        "policy.learn.target_kl": target_kl and round(1.5 * target_kl, 12),
    }


def _off_policy(algorithm: str, given: Arguments, envs: int) -> Settings:
    is_dqn = algorithm == "dqn"
    given.only("optimize_memory_usage", False, "replay keeps each observation once as it is")
    settings: Settings = {
        "replay.size": given.count("buffer_size", 1_000_000),
        "policy.nstep": given.count("n_steps", 1),
        **_update_ratio(given, 4 if is_dqn else 1, envs),
        "policy.learn.batch_size": given.count("batch_size", 32 if is_dqn else 256),
        "policy.learn.warmup_steps": given.count("learning_starts", 100, least=0),
        "policy.learn.target_tau": given.number("tau", 1.0 if is_dqn else 0.005),
    }
    own = _dqn(given) if is_dqn else _sac(given) if algorithm == "sac" else _td3(algorithm, given)
    return settings | own | _her(given)


def _update_ratio(given: Arguments, usual_steps: int, envs: int) -> Settings:
    value, updates = given.get("train_freq", usual_steps), given.count("gradient_steps", 1, least=-1)
    if updates == 0:
        raise given.wrong("gradient_steps", "-1, or 1 or more")
    match literal(value) if isinstance(value, str) else value:
        case [int(episodes), "episode"] if episodes > 0:
            if updates != -1:
                given.report.lacks("gradient_steps", updates, "with train_freq in episodes, each step gets one update")
            return {"policy.collect.episodes": episodes, "policy.learn.updates_per_step": 1.0}
        case [int(steps), "step"] | int(steps) if steps > 0:
            ratio = 1.0 if updates == -1 else updates / (steps * envs)
            return {"policy.collect.steps_per_env": steps, "policy.learn.updates_per_step": ratio}
    raise given.wrong("train_freq", "a number of steps, or a pair such as [1, episode]")


def _dqn(given: Arguments) -> Settings:
    first, last = given.number("exploration_initial_eps", 1.0), given.number("exploration_final_eps", 0.05)
    share = f"{100 * given.number('exploration_fraction', 0.1):.6f}".rstrip("0").rstrip(".")
    return {
        "policy.double": False,
        "policy.dueling": False,
        "policy.explore.epsilon": last if share == "0" else [[0, first], [f"{share}%", last]],
        "policy.learn.grad_clip": _grad_clip(given, 10),
        "policy.learn.target_period": given.count("target_update_interval", 10_000),
    }


def _sac(given: Arguments) -> Settings:
    weight, entropy = str(given.get("ent_coef", "auto")), given.get("target_entropy", "auto")
    is_tuned = weight.startswith("auto")
    if (temperature := as_number(weight.removeprefix("auto").removeprefix("_") or 1)) is None:
        raise given.wrong("ent_coef", "a number, auto, or such as auto_0.1")
    settings: Settings = {
        "policy.auto_temperature": is_tuned,
        "policy.learn.temperature": temperature,
        "policy.learn.target_period": given.count("target_update_interval", 1),
    }
    if is_tuned and entropy != "auto":
        settings["policy.learn.target_entropy"] = given.number("target_entropy", 0)
    return settings


def _td3(algorithm: str, given: Arguments) -> Settings:
    settings = _action_noise(given)
    if algorithm == "ddpg":
        return settings
    delay, noise = given.count("policy_delay", 2), given.number("target_policy_noise", 0.2)
    limit = given.number("target_noise_clip", 0.5)
    settings |= {"policy.learn.actor_period": delay, "policy.learn.target_period": delay}
    if noise and limit:
        return settings | {"policy.learn.target_noise": noise, "policy.learn.target_noise_clip": limit}
    return settings | {"policy.learn.target_noise": 0.0}


def _action_noise(given: Arguments) -> Settings:
    kind = str(given.get("noise_type", ""))
    if not kind:
        given.report.notes.append("There is no action noise, as in the original. policy.explore.sigma=0.1 adds some.")
        return {"policy.explore.sigma": 0.0}
    if given.get("noise_std") is None:
        raise given.wrong("noise_std", "a number, since there is a noise_type")
    sigma = given.number("noise_std", 0)
    if kind == "normal":
        return {"policy.explore.sigma": sigma}
    if kind != "ornstein-uhlenbeck":
        raise given.wrong("noise_type", "normal or ornstein-uhlenbeck")
    seconds = given.number("noise_dt", _OU_SECONDS)
    return {
        "policy.action_noise": kind,
        "policy.explore.sigma": round(sigma * seconds**0.5, 12),
        "policy.explore.theta": round(given.number("noise_theta", _OU_THETA) * seconds, 12),
    }


def _her(given: Arguments) -> Settings:
    kind, options = class_name(given.get("replay_buffer_class", "ReplayBuffer")), given.group("replay_buffer_kwargs")
    options.only("handle_timeout_termination", True, "a time limit always bootstraps")
    if kind != "HerReplayBuffer":
        if kind not in ("ReplayBuffer", "DictReplayBuffer", "NStepReplayBuffer"):
            given.lacks("replay_buffer_class")
        return {}
    options.get("copy_info_dict")  # Treadle sees for itself whether the reward needs it
    return {
        "her.strategy": str(options.get("goal_selection_strategy", "future")).lower().rpartition(".")[2],
        "her.copies": options.count("n_sampled_goal", 4),
    }


def _optimizer(algorithm: str, given: Arguments) -> Settings:
    network = given.group("policy_kwargs")
    options, chosen = network.group("optimizer_kwargs"), network.get("optimizer_class")
    is_usual_rmsprop = algorithm == "a2c" and given.flag("use_rms_prop", True) and chosen is None
    name = "RMSprop" if is_usual_rmsprop else class_name(chosen or "Adam")
    kind = "rmsprop" if name == "RMSpropTFLike" else _OPTIMIZERS.get(name, "adam")
    if name not in _OPTIMIZERS:
        network.lacks("optimizer_class", f"torch's {kind} takes its place")
    values: Settings = {"type": kind}
    if is_usual_rmsprop:
        values["eps"] = given.number("rms_prop_eps", 1e-5)
    elif algorithm in ON_POLICY and kind != "sgd":
        values["eps"] = 1e-5 if name == "Adam" and network.get("optimizer_kwargs") is None else 1e-8
    for key in (*_OPTIMIZER_KEYS.get(kind, ("eps", "betas")), "weight_decay"):
        if (value := options.get(key)) is not None:
            values[key] = value
    if name == "RMSpropTFLike":  # its epsilon is inside the root
        values["eps"] = options.number("eps", 1e-10) ** 0.5
    return {f"policy.learn.optimizer.{key}": value for key, value in values.items()}


def _gsde(algorithm: str, given: Arguments, settings: Settings) -> Settings:
    given.only("use_sde_at_warmup", False)
    period = given.count("sde_sample_freq", -1, least=-1)
    own: Settings = {
        "policy.type": "sac-gsde" if algorithm == "sac" else "ppo-gsde",
        # Stable-Baselines3 otherwise draws once for each rollout, and an episode's start draws here.
        "policy.noise_period": period if period > 0 else settings.get("policy.collect.steps_per_env", 1_000_000),
    }
    if algorithm != "a2c":
        return own
    given.report.notes.append("A2C with gSDE is ppo-gsde with one unclipped update on each rollout.")
    return own | {
        "policy.learn.epochs": 1,
        "policy.learn.batch_size": None,
        "policy.learn.clip_range": None,
        "policy.learn.standardize_advantages": given.flag("normalize_advantage", False),
    }
