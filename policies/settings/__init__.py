"""Each algorithm's settings and defaults: the `policy` group of a config. No torch, so that mistakes show at once."""

from policies.settings import bandits, cloning, continuous, meta, multi_agent, on_policy, q_learning

BUILT_IN = on_policy.BUILT_IN | q_learning.BUILT_IN | continuous.BUILT_IN | cloning.BUILT_IN | bandits.BUILT_IN
BUILT_IN |= multi_agent.BUILT_IN | meta.BUILT_IN
