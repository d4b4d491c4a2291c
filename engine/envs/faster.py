"""Pointing out a version of an environment that steps all its copies at once."""

import gymnasium as gym

from engine.config.env_settings import EnvSettings
from engine.envs.tensor.sources import has_tensor_version

_MANY_COPIES = 32


def faster_versions(settings: EnvSettings, example: gym.Env) -> str | None:
    """What to tell a user who steps many copies one by one. Wrappers are for single copies, so they rule it out."""
    if settings.num_envs < _MANY_COPIES or settings.wrappers:
        return None
    ways = ["env.type=tensor"] if has_tensor_version(settings.id, settings.kwargs) else []
    vector = getattr(example.spec, "vector_entry_point", None)
    if isinstance(vector, str) and vector.startswith("gymnasium."):  # another's may need arguments that its id gave
        ways.append(f"env.id={vector}")
    if not ways:
        return None
    return f"The {settings.num_envs} copies of {settings.id} step one by one. {' or '.join(ways)} steps them at once."
