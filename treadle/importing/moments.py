"""The state of a model's optimisers, which torch saves by each weight's position."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from policies import BuiltPolicy
from treadle.importing.archive import Archive, Tensors
from treadle.importing.arguments import as_number

Moment = Literal["means", "squares"]

# Treadle's name for each of torch's running averages, and what it is an average of.
_AVERAGES: dict[str, tuple[str, Moment]] = {
    "exp_avg": ("means", "means"),
    "exp_avg_sq": ("squares", "squares"),
    "square_avg": ("squares", "squares"),
}
_FILES = {"actor": "actor.optimizer.pth", "critic": "critic.optimizer.pth", "temperature": "ent_coef_optimizer.pth"}
_ONLY_FILE = "policy.optimizer.pth"
_OWNERS = {"actor": "actor.", "critic": "critic.", "temperature": "log_ent_coef"}


@dataclass(frozen=True)
class _Saved:
    group: Mapping[str, object]
    states: list[Mapping[str, object]]  # for each weight


def last_learning_rate(archive: Archive) -> float | None:
    saved = _saved(archive, _ONLY_FILE) or _saved(archive, _FILES["actor"])
    return None if saved is None else as_number(saved.group.get("lr"))


def take_moments(
    policy: BuiltPolicy, archive: Archive, weights: Tensors, convert: Callable[[Tensors, Moment], Tensors]
) -> list[str]:
    """Give each optimiser its counterpart's running averages, if those fit. Returns the phases that start anew."""
    names, fresh = {parameter: name for name, parameter in policy.model.named_parameters()}, []
    for phase, optimizer in policy.optimizers.items():
        saved, state = _saved(archive, _FILES.get(phase, _ONLY_FILE)), optimizer.state_dict()
        found = _averages(saved, _trained(weights, _OWNERS.get(phase, ""), len(saved.states))) if saved else {}
        if not (saved and found and {_AVERAGES[key][0] for key in found} == state.keys() & {"means", "squares"}):
            fresh.append(phase)
            continue
        # TD3 adds its critics' losses and SAC halves that sum, where Treadle takes their mean.
        share = (1 + ("log_ent_coef" in weights)) / len(policy.model.critics) if phase == "critic" else 1.0
        for key, averages in found.items():
            own, moment = _AVERAGES[key]
            converted = convert({name: averages.get(name, 0 * weight) for name, weight in weights.items()}, moment)
            factor = share if moment == "means" else share**2
            state[own] = [factor * converted[names[parameter]] for parameter in optimizer.parameters]
        if "decays" in state:
            steps = torch.as_tensor(saved.states[0].get("step", 0), dtype=torch.float64)
            state["decays"] = [beta**steps for beta in policy.cfg.learn.optimizer.betas or (0.9, 0.999)]
            state |= {"steps": [steps]} if "steps" in state else {}
        optimizer.load_state_dict(state)
    return fresh


def _saved(archive: Archive, file: str) -> _Saved | None:
    match archive.extras.get(file):
        case {"param_groups": [{"params": list(positions)} as group], "state": dict(states)}:
            return _Saved(group, [states.get(position, {}) for position in positions])
    return None


def _trained(weights: Tensors, owner: str, count: int) -> Tensors:
    """The weights of one optimiser, in its order. A shared extractor is saved under several names."""
    own = {name: each for name, each in weights.items() if name.startswith(owner)}
    own = {name: each for name, each in own.items() if not name.startswith(("pi_features_", "q_net_target."))}
    return own if len(own) == count else {name: each for name, each in own.items() if not name.startswith("vf_")}


def _averages(saved: _Saved, weights: Tensors) -> dict[str, Tensors]:
    """Each one that is there for every weight, by the weight's name."""
    found = {}
    for key in _AVERAGES if len(weights) == len(saved.states) > 0 else ():
        given = {name: state.get(key) for name, state in zip(weights, saved.states, strict=True)}
        tensors = {name: each.float() for name, each in given.items() if isinstance(each, Tensor)}
        if all(name in tensors and tensors[name].shape == weight.shape for name, weight in weights.items()):
            found[key] = tensors
    return found if all(each.isfinite().all() for tensors in found.values() for each in tensors.values()) else {}
