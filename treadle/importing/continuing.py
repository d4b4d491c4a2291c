"""A saved model's hyperparameters, as they should be for training that starts from it.

Treadle counts its steps from 0, with an empty replay. So what the model has behind it, such as exploration and the
high end of a schedule, must not happen again.
"""

import re

from treadle.importing.archive import Archive
from treadle.importing.arguments import Arguments, Settings, as_number
from treadle.importing.learning import CLIP_RANGE, LEARNING_RATES, ON_POLICY
from treadle.importing.moments import last_learning_rate
from treadle.importing.report import Report
from treadle.importing.saved_spaces import numbers_in

_NUMBERS = """n_envs gamma n_steps gae_lambda ent_coef vf_coef max_grad_norm batch_size n_epochs normalize_advantage
target_kl use_sde sde_sample_freq use_sde_at_warmup buffer_size learning_starts tau gradient_steps target_entropy
target_update_interval exploration_initial_eps exploration_final_eps exploration_fraction policy_delay
target_policy_noise target_noise_clip""".split()  # noqa: SIM905
_LEAST_SHARE = 0.1  # of a schedule's first value, since at 0 nothing is learned
# Critics that are trained on a few episodes alone forget the rest, and the policy then fails for a while.
_WARMUP_SHARE, _LEAST_WARMUP, _MOST_WARMUP = 0.25, 1000, 10_000


def saved_arguments(algorithm: str, archive: Archive, report: Report) -> Arguments:
    """In the form of a Zoo block."""
    data = archive.data
    values = {name: data[name] for name in _NUMBERS if name in data and not isinstance(data[name], dict)}
    if unread := [name for name in _NUMBERS if isinstance(data.get(name), dict)]:
        report.notes.append(f"Saved only as pickles, and so at their defaults: {', '.join(unread)}.")
    for name in ("policy_kwargs", "replay_buffer_kwargs"):
        values[name] = {key: value for key, value in archive.attributes(name).items() if key != ":type:"}
    values["learning_rate"] = _learning_rate(algorithm, archive, report)
    if algorithm == "ppo":
        values["clip_range"] = _held(archive, "clip_range", report) or _unknown("clip_range", CLIP_RANGE, report)
        if data.get("clip_range_vf") is not None:
            values["clip_range_vf"] = _held(archive, "clip_range_vf", report) or _unknown("clip_range_vf", None, report)
    if algorithm in ON_POLICY:
        return Arguments(values | {"use_rms_prop": False}, report)  # if it did, policy_kwargs say so
    module = str(archive.attributes("replay_buffer_class").get("__module__", "stable_baselines3.common.buffers"))
    kinds = {"stable_baselines3.common.buffers": None, "stable_baselines3.her.her_replay_buffer": "HerReplayBuffer"}
    values["replay_buffer_class"] = kinds.get(module, f"a class in {module}")
    values["train_freq"] = _train_freq(algorithm, archive, report)
    return Arguments(values | _action_noise(algorithm, archive, report), report)


def going_on(algorithm: str, archive: Archive, given: Arguments) -> Settings:
    done, planned = _count(archive, "num_timesteps"), _count(archive, "_total_timesteps")
    settings: Settings = {"run.env_steps": planned} if planned else {}
    given.report.notes.append(f"Steps count from 0 again, after the model's own {done:,}.")
    if algorithm in ON_POLICY:
        return settings
    refill = min(max(round(done * _WARMUP_SHARE), _LEAST_WARMUP), _MOST_WARMUP)
    warmup = max(given.count("learning_starts", 100, least=0), refill)
    settings["policy.learn.warmup_steps"] = warmup
    given.report.notes.append(f"Replay starts empty, so updates wait for policy.learn.warmup_steps ({warmup:,}).")
    if algorithm == "sac" and str(given.get("ent_coef", "auto")).startswith("auto"):
        settings["policy.learn.temperature"] = 1.0  # the whole of it is then a weight, which run.init_from takes too
    if algorithm != "dqn":
        return settings | {"policy.explore.random_steps": 0}
    last, now = given.number("exploration_final_eps", 0.05), as_number(archive.data.get("exploration_rate"))
    left = round(given.number("exploration_fraction", 0.1) * planned) - done
    if done:
        settings["policy.explore.epsilon"] = [[0, now], [left, last]] if now and left > 0 else last
    return settings


def _count(archive: Archive, name: str) -> int:
    return max(int(as_number(archive.data.get(name)) or 0), 0)


def _learning_rate(algorithm: str, archive: Archive, report: Report) -> float:
    if (rate := _held(archive, "learning_rate", report)) is not None:
        return rate
    usual, last = LEARNING_RATES[algorithm], last_learning_rate(archive)
    if last is None or last < usual * _LEAST_SHARE**2:
        rate, origin = float(f"{usual * _LEAST_SHARE:.6g}"), "a tenth of the usual one"
    else:
        rate, origin = last, "its last value"
    report.notes.append(f"learning_rate is a pickled function. It stays at {rate:g}, {origin}.")
    return rate


def _held(archive: Archive, name: str, report: Report) -> float | None:
    """A number, or where a linear schedule had come to. None for a function, of which nothing can be read."""
    if (number := as_number(archive.data.get(name))) is not None:
        return number
    attributes = archive.attributes(name)
    if inner := re.fullmatch(r"(?:Constant|(?:Simple)?Linear)Schedule\((.*)\)", str(attributes.get("value_schedule"))):
        attributes = dict(re.findall(r"(\w+)=([^,]+)", inner[1]))
    elif not re.search(r"\.(Constant|(Simple)?Linear)Schedule'", str(attributes.get(":type:"))):
        return None
    known = {key: number for key, value in attributes.items() if (number := as_number(value)) is not None}
    if (start := known.get("start", known.get("initial_value"))) is None:
        return known.get("val")
    progress = 1 - (as_number(archive.data.get("_current_progress_remaining")) or 0)
    reached = start + (known.get("end", 0) - start) * min(progress / (known.get("end_fraction") or 1), 1)
    value = float(f"{max(reached, start * _LEAST_SHARE):.6g}")
    report.notes.append(f"{name} had gone from {start:g} to {reached:.3g}. It stays at {value:g}.")
    return value


def _unknown(name: str, usual: float | None, report: Report) -> float | None:
    report.notes.append(f"{name} is a pickled function, so it is at its default, {usual}.")
    return usual


def _train_freq(algorithm: str, archive: Archive, report: Report) -> int:
    """It is saved only as a pickle, but the counts of steps and updates give it away."""
    if isinstance(given := archive.data.get("train_freq"), int) and given > 0:  # before version 1.0
        return given
    envs, each = max(_count(archive, "n_envs"), 1), _count(archive, "gradient_steps")
    steps, idle = _count(archive, "num_timesteps") // envs, _count(archive, "learning_starts") // envs
    rounds, frequency = _count(archive, "_n_updates") // each if each else 0, None
    if rounds and steps > idle:
        least = max((steps - idle) // rounds, 1)
        near = range(least, min(steps // rounds, least + 10_000) + 1)
        exact = [guess for guess in near if steps // guess - idle // guess == rounds]
        frequency = min(exact, key=lambda guess: steps % guess > 0, default=max(round((steps - idle) / rounds), 1))
    origin = "as the counts of steps and updates suggest" if frequency else "its default"
    frequency = frequency or (4 if algorithm == "dqn" else 1)
    report.notes.append(f"train_freq is a pickle. It is taken to be {frequency}, {origin}.")
    return frequency


def _action_noise(algorithm: str, archive: Archive, report: Report) -> dict[str, object]:
    if not (noise := archive.attributes("action_noise")):
        return {}
    text = str(noise.get("_base_noise", noise.get(":type:")))  # with several environments, it is wrapped
    kind = "normal" if "NormalActionNoise" in text else "ornstein-uhlenbeck" if "OrnsteinUhlenbeck" in text else None
    sigmas = numbers_in(noise.get("_sigma", text.partition("sigma=")[2]))
    if algorithm == "sac":
        report.lacks("action_noise", text, "sac explores by its own distribution")
        return {}
    if kind is None or not sigmas.size:
        report.lacks("action_noise", text, "Gaussian noise of 0.1 takes its place")
        return {"noise_type": "normal", "noise_std": 0.1}
    if sigmas.min() != sigmas.max():
        report.lacks("action_noise", f"sigma={sigmas.tolist()}", "every component gets their mean")
    own = {"noise_theta": noise.get("_theta"), "noise_dt": noise.get("_dt")}
    return {"noise_type": kind, "noise_std": round(float(sigmas.mean()), 8), **own}
