"""Each algorithm's settings and defaults: the `policy` group of a config. No torch, so that mistakes show at once."""

from policies.bandits import settings as bandits
from policies.continuous import settings as continuous
from policies.exploration import settings as exploration
from policies.meta import settings as meta
from policies.multi_agent import settings as multi_agent
from policies.offline import settings as offline
from policies.on_policy import settings as on_policy
from policies.q_learning import settings as q_learning

BUILT_IN = on_policy.BUILT_IN | q_learning.BUILT_IN | continuous.BUILT_IN | offline.BUILT_IN | bandits.BUILT_IN
BUILT_IN |= multi_agent.BUILT_IN | meta.BUILT_IN | exploration.BUILT_IN
