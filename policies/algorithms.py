"""The built-in algorithms. A family's settings load when one of them is named, so that mistakes show at once."""

import importlib
from collections.abc import Iterator, Mapping

from policies.core.settings import PolicySettings

# By package and `policy.type`: the policy's name in `policies`, and that of its settings in the package's `settings`.
_FAMILIES = {
    "on_policy": {
        "pg": ("PGPolicy", "PGSettings"),
        "ppo": ("PPOPolicy", "PPOSettings"),
        "a2c": ("A2CPolicy", "A2CSettings"),
        "a3c": ("A3CPolicy", "A3CSettings"),
        "impala": ("IMPALAPolicy", "IMPALASettings"),
        "appo": ("APPOPolicy", "APPOSettings"),
    },
    "q_learning": {
        "simple-q": ("SimpleQPolicy", "SimpleQSettings"),
        "dqn": ("DQNPolicy", "DQNSettings"),
        "r2d2": ("R2D2Policy", "R2D2Settings"),
        "ngu": ("NGUPolicy", "NGUSettings"),
        "pqn": ("PQNPolicy", "PQNSettings"),
    },
    "continuous": {
        "ddpg": ("DDPGPolicy", "DDPGSettings"),
        "td3": ("TD3Policy", "TD3Settings"),
        "td3-vae": ("TD3VAEPolicy", "TD3VAESettings"),
        "sac": ("SACPolicy", "SACSettings"),
        "tqc": ("TQCPolicy", "TQCSettings"),
        "crossq": ("CrossQPolicy", "CrossQSettings"),
        "droq": ("DroQPolicy", "DroQSettings"),
        "simba": ("SimBaPolicy", "SimBaSettings"),
        "td7": ("TD7Policy", "TD7Settings"),
        "cql": ("CQLPolicy", "CQLSettings"),
    },
    "offline": {
        "bc": ("BCPolicy", "BCSettings"),
        "marwil": ("MARWILPolicy", "MARWILSettings"),
        "td3-bc": ("TD3BCPolicy", "TD3BCSettings"),
        "iql": ("IQLPolicy", "IQLSettings"),
    },
    "bandits": {
        "lin-ucb": ("LinUCBPolicy", "BanditSettings"),
        "lin-ts": ("LinTSPolicy", "BanditSettings"),
    },
    "multi_agent": {
        "ca2c": ("CA2CPolicy", "CA2CSettings"),
        "mappo": ("MAPPOPolicy", "MAPPOSettings"),
        "networked-pg": ("NetworkedPGPolicy", "NetworkedPGSettings"),
        "vdn": ("VDNPolicy", "VDNSettings"),
        "qmix": ("QMIXPolicy", "QMIXSettings"),
        "moa-a3c": ("MOAA3CPolicy", "MOAA3CSettings"),
        "moa-ppo": ("MOAPPOPolicy", "MOAPPOSettings"),
        "moa-impala": ("MOAIMPALAPolicy", "MOAIMPALASettings"),
    },
    "meta": {
        "maml": ("MAMLPolicy", "MAMLSettings"),
        "mb-mpo": ("MBMPOPolicy", "MBMPOSettings"),
    },
    "exploration": {
        "sac-gsde": ("SACGSDEPolicy", "SACGSDESettings"),
        "ppo-gsde": ("PPOGSDEPolicy", "PPOGSDESettings"),
    },
}
_PACKAGES = {name: package for package, members in _FAMILIES.items() for name in members}
POLICY_NAMES = {name: _FAMILIES[package][name][0] for name, package in _PACKAGES.items()}


class _Algorithms(Mapping[str, tuple[str, type[PolicySettings]]]):
    def __getitem__(self, name: str) -> tuple[str, type[PolicySettings]]:
        policy, settings = _FAMILIES[package := _PACKAGES[name]][name]
        return policy, getattr(importlib.import_module(f"policies.{package}.settings"), settings)

    def __iter__(self) -> Iterator[str]:
        return iter(_PACKAGES)

    def __len__(self) -> int:
        return len(_PACKAGES)


BUILT_IN = _Algorithms()
