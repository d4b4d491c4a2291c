"""From `policy_kwargs` to `policy.model`."""

import math

from treadle.importing.arguments import Arguments, Settings
from treadle.importing.learning import ON_POLICY
from treadle.importing.literals import class_name, literal

ACTIVATIONS = {
    "Tanh": "tanh",
    "ReLU": "relu",
    "ELU": "elu",
    "GELU": "gelu",
    "SiLU": "silu",
    "LeakyReLU": "leaky_relu",
    "Mish": "mish",
}
EXTRACTORS = ("FlattenExtractor", "NatureCNN", "CombinedExtractor")
SAC_MEAN_LIMIT = 2.0  # of sac-gsde
_POLICIES = ("MlpPolicy", "CnnPolicy", "MultiInputPolicy")
_SIZES = {"sac": [256, 256], "td3": [400, 300], "ddpg": [400, 300]}


def activation_of(algorithm: str, network: Arguments) -> str | None:
    """None if Treadle has no such one."""
    return ACTIVATIONS.get(class_name(network.get("activation_fn", "Tanh" if algorithm in ON_POLICY else "ReLU")))


def layer_settings(algorithm: str, actor: list[int], critic: list[int], has_cnn: bool, activation: str) -> Settings:
    settings: Settings = {"policy.model.hidden_sizes": actor}
    # After convolutions, only a critic with sizes of its own has layers of its own.
    if algorithm != "dqn" and (critic != actor or (actor and has_cnn and algorithm in ON_POLICY)):
        settings["policy.model.critic_hidden_sizes"] = critic
    return settings | ({"policy.model.activation": activation} if actor or critic else {})


def nature_encoder(features: int) -> object:
    return "nature" if features == 512 else {"type": "nature", "kwargs": {"features": features}}


def described_network(algorithm: str, given: Arguments, images: bool | None) -> Settings:
    """The network that a Zoo block describes. `images` is whether the observations hold any, if that is known."""
    network, policy = given.group("policy_kwargs"), given.get("policy", "MlpPolicy")
    if policy not in _POLICIES:
        given.lacks("policy", "the built-in network takes its place")
    extractor = class_name(network.get("features_extractor_class", "FlattenExtractor"))
    if extractor not in EXTRACTORS:
        network.lacks("features_extractor_class", "give policy.model.encoder your own")
    is_nature = policy == "CnnPolicy" or extractor == "NatureCNN"
    has_cnn = is_nature or (policy == "MultiInputPolicy" and bool(images))
    settings: Settings = {"policy.model.encoder": "flat" if policy == "MlpPolicy" else "auto"}
    if has_cnn:
        name, usual = ("features_dim", 512) if is_nature else ("cnn_output_dim", 256)
        settings["policy.model.encoder"] = nature_encoder(network.group("features_extractor_kwargs").count(name, usual))
    if (activation := activation_of(algorithm, network)) is None:
        activation = "tanh" if algorithm in ON_POLICY else "relu"
        network.lacks("activation_fn", f"{activation} takes its place")
    settings |= layer_settings(algorithm, *_sizes(algorithm, network, is_nature), has_cnn, activation)
    network.only("normalize_images", True, "pixels are always divided by 255")
    if algorithm in ON_POLICY and given.flag("use_sde", False):
        if network.flag("ortho_init", True):
            given.report.lacks("policy_kwargs.ortho_init", True, "ppo-gsde's dense layers start out uniform")
        if network.flag("share_features_extractor", True) and has_cnn:
            given.report.lacks("policy_kwargs.share_features_extractor", True, "ppo-gsde's critic has its own encoder")
    elif algorithm in ON_POLICY:
        settings["policy.model.init"] = "orthogonal" if network.flag("ortho_init", True) else "uniform"
        if not network.flag("share_features_extractor", True) and has_cnn:
            settings["policy.model.share_encoder"] = False
    elif algorithm != "dqn":
        network.only("share_features_extractor", False, "each network has an encoder of its own")
        settings["policy.critics"] = network.count("n_critics", 1 if algorithm == "ddpg" else 2)
    return settings


def initial_deviation(algorithm: str, given: Arguments, radius: float | None) -> Settings:
    """`radius` is half the range of the actions, in which Treadle counts, or None if they are not continuous."""
    network, is_gsde = given.group("policy_kwargs"), given.flag("use_sde", False)
    if algorithm == "sac":
        log_std, radius = network.number("log_std_init", -3), 1.0 if is_gsde else None
    elif algorithm in ON_POLICY:
        log_std = network.number("log_std_init", 0)
    else:
        return {}
    if abs(log_std) > 50:
        raise network.wrong("log_std_init", "between -50 and 50")
    return {} if radius is None else {"policy.model.initial_std": float(f"{math.exp(log_std) / radius:.6g}")}


def _sizes(algorithm: str, network: Arguments, is_nature: bool) -> tuple[list[int], list[int]]:
    """The actor's and the critic's."""
    after_nature = [256, 256] if algorithm in _SIZES else []
    given = network.get("net_arch", after_nature if is_nature else _SIZES.get(algorithm, [64, 64]))
    critic_key = "vf" if algorithm in ON_POLICY else "qf"
    shared: list[object]
    match literal(given) if isinstance(given, str) else given:
        case dict(own):
            shared = []
        case [*shared, dict(own)]:
            if shared:
                network.lacks("net_arch", "actor and critic each get a copy of the shared layers")
        case [*shared]:
            own = {}
        case _:
            shared, own = [None], {}
    actor, critic = (own.get(key, []) for key in ("pi", critic_key))
    if isinstance(actor, list) and isinstance(critic, list) and own.keys() <= {"pi", critic_key}:
        actor, critic = [*shared, *actor], [*shared, *critic]
        if all(type(size) is int for size in actor + critic):
            return actor, critic
    raise network.wrong("net_arch", f"a list of sizes, or dict(pi=[...], {critic_key}=[...])")
