"""The asynchronous advantage actor-critic (Mnih 2016): A2C, whose gradients may come from weights some updates old."""

from policies.on_policy.a2c import A2CPolicy
from policies.on_policy.settings import A3CSettings

A3CPolicy = A2CPolicy.with_updates("A3CPolicy", settings=A3CSettings, tolerates_lag=True, recipe="gradients")
