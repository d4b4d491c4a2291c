"""Giving a new policy all that a saved model has learned."""

import torch
from torch import Tensor

from engine.errors import ConfigError
from policies import BuiltPolicy
from treadle.importing.archive import Archive, Tensors
from treadle.importing.fitting import Inputs
from treadle.importing.moments import take_moments
from treadle.importing.report import Report
from treadle.importing.structure import Structure
from treadle.importing.weights import Conversion

_CUSTOM = "A custom network, or one with layers of its own, cannot be imported."
_COPIES = ("pi_features_extractor.", "vf_features_extractor.", "actor_target.", "critic_target.", "q_net_target.")


def load_model(
    policy: BuiltPolicy, archive: Archive, structure: Structure, inputs: Inputs, statistics: Tensors, report: Report
) -> None:
    weights = archive.weights | (_temperature(policy, archive, report) if structure.algorithm == "sac" else {})
    online = _checked(policy, structure, inputs, weights)
    fresh_statistics = policy.normalizer.get_statistics() if policy.normalizer else {}
    policy.set_weights(online | {name: statistics.get(name, each) for name, each in fresh_statistics.items()})
    if policy.targets:
        lagging = {name.replace("_target.", ".", 1): each for name, each in weights.items() if "_target." in name}
        target = _checked(policy, structure, inputs, weights | lagging)
        prefix = "critics." if structure.algorithm == "sac" else ""
        policy.target.load_state_dict({name: target[prefix + name] for name in policy.target.state_dict()})
    fresh = take_moments(policy, archive, weights, lambda *given: Conversion(policy, structure, inputs, *given).result)
    if fresh:
        whose = f" of the {' and the '.join(fresh)}" if len(policy.optimizers) > 1 else ""
        report.notes.append(f"The optimiser{whose} starts anew, since the model has no moments that fit it.")


def _checked(policy: BuiltPolicy, structure: Structure, inputs: Inputs, weights: Tensors) -> Tensors:
    """Every weight of each side must have its counterpart, or the two would compute different things."""
    try:
        conversion = Conversion(policy, structure, inputs, weights)
    except KeyError as error:
        raise ConfigError(f"The model has no weight {error}. {_CUSTOM}") from None
    except (IndexError, RuntimeError) as error:
        raise ConfigError(f"The model's weights do not fit its own spaces ({error}). {_CUSTOM}") from None
    if unread := [name for name in weights if name not in conversion.read and not name.startswith(_COPIES)]:
        raise ConfigError(f"Treadle's network has no place for the model's {unread[0]}. {_CUSTOM}")
    given, own = (
        {(k, tuple(v.shape)) for k, v in each.items()} for each in (conversion.result, policy.model.state_dict())
    )
    if given != own:
        name, shape = min(given ^ own)
        raise ConfigError(
            f"The model's layers are not those that Treadle builds for {policy.observation_space}, starting with "
            f"{name} {list(shape)}. {_CUSTOM}"
        )
    return conversion.result


def _temperature(policy: BuiltPolicy, archive: Archive, report: Report) -> Tensors:
    """The logarithm of the factor on policy.learn.temperature, which is 1 if that is not tuned."""
    match archive.extras.get("pytorch_variables.pth", archive.extras.get("tensors.pth")):
        case {"log_ent_coef": Tensor() as learned} if learned.numel() == 1 and learned.isfinite().all():
            return {"log_ent_coef": learned.detach().float()}
    if policy.cfg.auto_temperature:
        report.notes.append("The model holds no learned entropy coefficient, so that starts anew.")
    return {"log_ent_coef": torch.zeros(1)}
