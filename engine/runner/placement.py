"""Which roles and which device a learner has, when a run has several processes."""

import re

import torch

from engine.config.schema import RunSettings
from engine.devices import best_device
from engine.errors import ConfigError
from engine.runner.roles import Role


def lead_roles(run: RunSettings) -> set[Role]:
    """The lead learner also does what no other process is there for."""
    elsewhere = {Role.COLLECTOR: run.collectors, Role.EVALUATOR: run.evaluators}
    return {role for role in Role if not elsewhere.get(role)}


def with_device_to_share(run: RunSettings) -> RunSettings:
    """The lead settles `auto` for all learners, since their machines may differ, and checks that each can have one."""
    if run.learners == 1:
        return run
    name = run.device if run.device != "auto" else "cuda" if best_device() == "cuda" else "cpu"
    kind = name.partition(":")[0]
    if kind not in ("cpu", "cuda"):
        raise ConfigError(
            f"run.learners={run.learners} needs a CUDA GPU for each learner, or the CPU, and run.device={name} cannot "
            "be shared out. Set run.learners=1, or run.device=cpu."
        )
    if kind == "cuda" and not run.cluster and (last := first_gpu(name) + run.learners - 1) >= torch.cuda.device_count():
        raise ConfigError(
            f"run.learners={run.learners} needs a GPU for each learner, up to cuda:{last}, and this machine has "
            f"{torch.cuda.device_count()}. Lower run.learners, or set run.device=cpu."
        )
    return run.model_copy(update={"device": name})


def learner_device(run: RunSettings, rank: int) -> str:
    """Each of several learners takes a GPU of its own. Ray shows each of its actors just one."""
    if not takes_gpus(run):
        return run.device
    return "cuda:0" if run.cluster and rank else f"cuda:{first_gpu(run.device) + rank}"


def takes_gpus(run: RunSettings) -> bool:
    return run.learners > 1 and run.device.startswith("cuda")


def first_gpu(name: str) -> int:
    """The lead's."""
    if not (found := re.fullmatch(r"cuda(?::(\d+))?", name)):
        raise ConfigError(f"run.device: cannot use '{name}'. Use cuda, or a number after it, as in cuda:1.")
    return int(found[1] or 0)
