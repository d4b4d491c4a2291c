"""Which algorithm and which layers a saved model has. One that Treadle cannot compute is refused here."""

import re
from dataclasses import dataclass, field

from engine.errors import ConfigError
from treadle.importing.archive import Archive, Tensors
from treadle.importing.arguments import Arguments, Settings
from treadle.importing.learning import ON_POLICY
from treadle.importing.literals import class_name
from treadle.importing.networks import (
    ACTIVATIONS,
    EXTRACTORS,
    SAC_MEAN_LIMIT,
    activation_of,
    layer_settings,
    nature_encoder,
)

_KNOWN = "Only Stable-Baselines3's own PPO, A2C, DQN, SAC, TD3 and DDPG can be imported."
_FAMILIES = {f"stable_baselines3.{name}.policies": name for name in ("common", "dqn", "sac", "td3")}
# They shape only the first weights, or what the weights themselves show.
_SHOWN = ("net_arch", "ortho_init", "log_std_init", "features_extractor_kwargs", "n_critics", "full_std", "use_sde")


@dataclass(frozen=True)
class Network:
    extractor: str  # the start of its weights' names
    layers: list[str]  # the dense ones, with the output last

    def hidden_sizes(self, weights: Tensors) -> list[int]:
        return [len(weights[f"{layer}.weight"]) for layer in self.layers[:-1]]


@dataclass(frozen=True)
class Structure:
    algorithm: str
    actor: Network
    critics: list[Network] = field(default_factory=list)
    is_gsde: bool = False
    uses_expln: bool = False  # gSDE's deviations then grow more slowly than the exponential
    scales_images: bool = True


def algorithm_of(archive: Archive) -> str:
    data, module = archive.data, archive.attributes("policy_class").get("__module__")
    if (family := _FAMILIES.get(str(module))) is None:
        owner = "sb3-contrib's" if str(module).startswith("sb3_contrib") else "a custom one,"
        raise ConfigError(f"The model's policy class is {owner} from {module}. {_KNOWN}")
    if family == "td3":
        is_ddpg = data.get("policy_delay") == 1 and data.get("target_noise_clip") == 0
        return "ddpg" if is_ddpg else "td3"
    if "cg_max_steps" in data:
        raise ConfigError(f"The model is sb3-contrib's TRPO. {_KNOWN}")
    return family if family != "common" else "ppo" if "n_epochs" in data else "a2c"


def structure_of(algorithm: str, weights: Tensors, given: Arguments) -> Structure:
    network, is_gsde = given.group("policy_kwargs"), given.flag("use_sde", False)
    if (extractor := class_name(network.get("features_extractor_class", EXTRACTORS[0]))) not in EXTRACTORS:
        raise ConfigError(
            f"The model has the custom features extractor {extractor}, whose code is not in its weights. "
            f"Only {', '.join(EXTRACTORS)} can be imported."
        )
    if network.flag("squash_output", False):
        raise ConfigError("The model has squash_output=True, and Treadle's PPO puts no tanh on its actions.")
    if network.number("clip_mean", SAC_MEAN_LIMIT) != SAC_MEAN_LIMIT and is_gsde:
        raise ConfigError(f"The model has clip_mean={network.get('clip_mean')}, and sac-gsde always clips at 2.")
    for name in _SHOWN:
        network.get(name)
    actor, critics = _networks(algorithm, weights, network, is_gsde)
    for each in (actor, *critics):
        if not each.layers or any(getattr(weights.get(f"{layer}.weight"), "ndim", 0) != 2 for layer in each.layers):
            raise ConfigError(f"The model's weights are not those of {algorithm.upper()}'s own network. {_KNOWN}")
    if algorithm not in ON_POLICY and any(len(critic.layers) == 1 for critic in critics):
        raise ConfigError(
            "The model's critic has no hidden layer (net_arch), and Treadle's critic of actions needs one."
        )
    flags = network.flag("use_expln", False), network.flag("normalize_images", True)
    return Structure(algorithm, actor, critics, is_gsde, *flags)


def network_settings(structure: Structure, weights: Tensors, given: Arguments) -> Settings:
    algorithm, actor, network = structure.algorithm, structure.actor, given.group("policy_kwargs")
    if (activation := activation_of(algorithm, network)) is None:
        raise ConfigError(
            f"The model's activation_fn is {network.get('activation_fn')}. Treadle has only {', '.join(ACTIVATIONS)}."
        )
    dense = [each for name, each in weights.items() if name.startswith(actor.extractor) and ".linear.0.bias" in name]
    sizes = [each.hidden_sizes(weights) for each in (actor, *structure.critics)]
    settings = layer_settings(algorithm, sizes[0], sizes[-1], bool(dense), activation)
    settings["policy.model.encoder"] = nature_encoder(len(dense[0])) if dense else "flat"
    is_shared = network.flag("share_features_extractor", algorithm in ON_POLICY)
    if algorithm in ON_POLICY and not structure.is_gsde:
        settings |= {"policy.model.share_encoder": False} if dense and not is_shared else {}
    elif dense and is_shared:
        network.lacks("share_features_extractor", "each network gets a copy of the encoder, and trains it apart")
    if algorithm not in (*ON_POLICY, "dqn") and len(structure.critics) != (1 if algorithm == "ddpg" else 2):
        settings["policy.critics"] = len(structure.critics)
    if any(name.startswith("mlp_extractor.shared_net.") for name in weights):
        network.lacks("net_arch", "actor and critic each get a copy of the shared layers, and train it apart")
    return settings


def _networks(algorithm: str, weights: Tensors, network: Arguments, is_gsde: bool) -> tuple[Network, list[Network]]:
    def layers(prefix: str) -> list[str]:
        found = (re.fullmatch(rf"{re.escape(prefix)}\.(\d+)\.weight", name) for name in weights)
        return [f"{prefix}.{number}" for number in sorted(int(each[1]) for each in found if each)]

    if algorithm == "dqn":
        return Network("q_net.features_extractor.", layers("q_net.q_net")), []
    if algorithm in ON_POLICY:
        shared = layers("mlp_extractor.shared_net")  # before version 1.8
        owner = "" if network.flag("share_features_extractor", True) else "vf_"
        critic = Network(f"{owner}features_extractor.", [*shared, *layers("mlp_extractor.value_net"), "value_net"])
        return Network("features_extractor.", [*shared, *layers("mlp_extractor.policy_net"), "action_net"]), [critic]
    own = [*layers("actor.latent_pi"), "actor.mu.0" if is_gsde else "actor.mu"]
    count = len({name.split(".")[1] for name in weights if name.startswith("critic.qf")})
    critics = [Network("critic.features_extractor.", layers(f"critic.qf{index}")) for index in range(max(count, 1))]
    return Network("actor.features_extractor.", own if algorithm == "sac" else layers("actor.mu")), critics
