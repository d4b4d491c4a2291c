"""Starting a policy from the weights of another, which may be of another algorithm."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from engine.config.schema import setting
from engine.datasets.spaces import are_alike
from engine.envs.spaces import is_saved_space, space_from_state
from engine.errors import ConfigError
from engine.notices import log
from policies.core.built import BuiltPolicy
from policies.core.contract import Policy

Network = dict[str, str]  # each weight's own name, by the name that it has in either layout
_STATISTICS = {"normalizer/obs": "observation statistics", "normalizer/returns": "reward statistics"}
_MEANING = ("model.activation", "normalize.observations")


def take_weights(policy: Policy, saved: Mapping[str, Any], saved_cfg: Mapping[str, Any], source: str) -> None:
    """Load each network of a saved policy that fits as a whole. Half of one would compute nothing useful."""
    _check_same_meaning(policy, saved, saved_cfg, source)
    weights, theirs = _weights_of(policy), saved["weights"]
    own, offered = _networks(weights), _networks(theirs)
    taken = [name for name in own if _shapes(own[name], weights) == _shapes(offered.get(name, {}), theirs)]
    if not any(
        weights[key].ndim > 1 for name in taken if name not in _STATISTICS.values() for key in own[name].values()
    ):
        raise ConfigError(
            f"run.init_from: no network of {source}'s {saved['name']} ({_listed(offered, theirs)}) fits this "
            f"{type(policy).__name__} ({_listed(own, weights)}). Give the two the same policy.model."
        )
    for name in taken:
        weights.update({key: theirs[offered[name][common]] for common, key in own[name].items()})
    policy.set_weights(weights)
    for target in policy.targets if isinstance(policy, BuiltPolicy) else ():
        target.sync()
    groups = {"Starting fresh": own.keys() - taken, "Not used": offered.keys() - taken}
    rest = "".join(f" {label}: {', '.join(sorted(names))}." for label, names in groups.items() if names)
    log.warning(f"Taken from {source}: {', '.join(taken)}.{rest}")


def _check_same_meaning(policy: Policy, saved: Mapping[str, Any], saved_cfg: Mapping[str, Any], source: str) -> None:
    """Weights of the right shape are no use if they would be given, or would give, something else."""
    for name in ("observation_space", "action_space"):
        own, theirs = getattr(policy, name), space_from_state(saved[name])
        difference = f"{source} was trained with the {name} {theirs}, and this run has {own}"
        if not are_alike(own, theirs):
            raise ConfigError(f"run.init_from: {difference}. Train the two with the same env.id.")
        if name == "action_space" and not is_saved_space(own, saved[name]):
            log.warning(f"{difference}. Its actions are stretched to the new bounds.")
    cfg = policy.cfg.model_dump()
    for key in (*_MEANING, *policy.cfg.weights_assume):
        then, now = setting(saved_cfg, f"policy.{key}", None), setting(cfg, key, None)
        if None not in (then, now) and then != now:
            raise ConfigError(
                f"run.init_from: {source} was trained with policy.{key}={str(then).lower()}, and its weights mean "
                "something else without that. Set it here too."
            )
    scales = {
        "normalize.rewards": (_scales_rewards(saved["weights"]), _scales_rewards(_weights_of(policy))),
        "discount_factor": (setting(saved_cfg, "policy.discount_factor", None), cfg.get("discount_factor")),
    }
    for key, (then, now) in scales.items():
        if None not in (then, now) and then != now and setting(cfg, key, None) is not None:
            log.warning(f"{source} was trained with another policy.{key}, so its values are on another scale.")


def _weights_of(policy: Policy) -> dict[str, Tensor]:
    return {**policy.get_weights(), **(policy.normalizer.get_statistics() if policy.normalizer else {})}


def _scales_rewards(weights: Mapping[str, Tensor]) -> bool:
    return any(key.startswith("normalizer/returns") for key in weights)


def _networks(weights: Mapping[str, Tensor]) -> dict[str, Network]:
    """A model with a shared trunk is named as one without, whose actor is that trunk's layers and then the head."""
    depth = len({key.split(".")[2] for key in weights if key.startswith("trunk.layers.")})
    renamed = {f"trunk.{name}.": f"actor.{name}." for name in ("layers", "activations")}
    renamed |= {"heads.actor.": f"actor.layers.{depth}.", "trunk.": "", "heads.": ""}
    networks: dict[str, Network] = defaultdict(dict)
    for key in weights:
        common = next((new + key.removeprefix(old) for old, new in renamed.items() if key.startswith(old)), key)
        name = next((each for prefix, each in _STATISTICS.items() if key.startswith(prefix)), None)
        networks[name or common.removeprefix("outputs.").partition(".")[0]][common] = key
    return dict(networks)


def _shapes(network: Network, weights: Mapping[str, Tensor]) -> dict[str, Any]:
    return {common: weights[key].shape for common, key in network.items()}


def _listed(networks: Mapping[str, Network], weights: Mapping[str, Tensor]) -> str:
    sizes = {name: sum(weights[key].numel() for key in each.values()) for name, each in networks.items()}
    return ", ".join(f"{name} of {size:,} weights" for name, size in sizes.items())
