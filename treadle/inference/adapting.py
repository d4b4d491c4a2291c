"""A meta-trained policy, adapting outside a run."""

from statistics import fmean

import gymnasium as gym
import numpy as np

from engine import Envs
from engine.config.env_settings import EnvSettings, FramePadding
from engine.config.types import Count, Natural, NonNegative, Settings
from engine.envs.spaces import are_same
from engine.errors import ConfigError
from engine.precision import float32_by_default
from middleware.collect.tasks import adapt_in, exploring_by
from policies.core.built import BuiltPolicy
from policies.meta.settings import TaskCollectSettings
from treadle.inference.agent import Agent


class _Request(Settings):
    episodes: Count
    steps: Count
    learning_rate: NonNegative
    seed: Natural


class AdaptingAgent(Agent):
    """Acts with the meta-trained weights until `adapt` fits them to a task."""

    def __init__(
        self,
        policy: BuiltPolicy,
        frame_stack: int = 1,
        mask_from_info: bool = True,
        frame_padding: FramePadding = "first",
    ) -> None:
        super().__init__(policy, frame_stack, frame_padding)
        self._env_settings = EnvSettings(
            frame_stack=frame_stack, frame_padding=frame_padding, mask_from_info=mask_from_info
        )
        self._meta_weights = policy.get_weights()

    @float32_by_default()
    def adapt(
        self,
        env: gym.Env,
        *,
        episodes: int | None = None,
        steps: int | None = None,
        learning_rate: float | None = None,
        seed: int | None = None,
    ) -> list[float]:
        """Explore in `env`, which is set to its task already, and act from now on with weights adapted to that.

        It starts from the meta-trained weights, and takes `steps` steps, each on `episodes` fresh episodes. The
        defaults are training's. Returns the mean return of the episodes before each step.
        """
        policy, learn = self.policy, self.policy.cfg.learn
        usual = {
            "episodes": getattr(policy.cfg.collect, "episodes", TaskCollectSettings().episodes),
            "steps": learn.inner_steps,
            "learning_rate": learn.inner_learning_rate,
            "seed": int(np.random.default_rng().integers(2**31)),
        }
        given = {"episodes": episodes, "steps": steps, "learning_rate": learning_rate, "seed": seed}
        asked = _Request.check({name: usual[name] if value is None else value for name, value in given.items()})
        envs = self._envs_of(env, asked.seed)
        self.forget()
        policy.coefs.inner_learning_rate = asked.learning_rate
        with exploring_by(policy, envs.rng("exploration")):
            params, rounds = adapt_in(policy, envs, asked.episodes, asked.steps)
        policy.model.load_state_dict(params, strict=False)  # without buffers, or what is frozen
        return [fmean(episode.reward for episode in each.episodes) for each in rounds]

    def forget(self) -> None:
        """Go back to the meta-trained weights."""
        self.policy.set_weights(self._meta_weights)
        self.reset()

    def _envs_of(self, env: gym.Env, seed: int) -> Envs:
        if not isinstance(env, gym.Env):
            raise ConfigError(f"adapt takes one Gymnasium environment, set to its task (got {env!r}).")
        envs = Envs(lambda: env, 1, seed, self._env_settings, evaluation=True)
        for name in ("observation_space", "action_space"):
            if not are_same(getattr(envs, name), getattr(self.policy, name)):
                raise ConfigError(
                    f"The environment's {name} is {getattr(envs, name)}, but the agent was trained on "
                    f"{getattr(self.policy, name)}. Give it the wrappers that it had in training."
                )
        return envs
