"""The asynchronous advantage actor-critic (Mnih 2016): A2C, whose gradients may come from weights some updates old."""

from policies.a2c import A2CPolicy
from policies.settings.on_policy import A3CSettings

A3CPolicy = A2CPolicy.with_updates("A3CPolicy", settings=A3CSettings, tolerates_lag=True)
