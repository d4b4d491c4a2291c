"""A reward that another run learned."""

from collections.abc import Mapping
from typing import Any

from engine import checkpoint
from engine.checkpoint.run_folder import locate, saved_config
from engine.config.documents import plain
from engine.config.trust import TrustPolicy
from engine.datasets.dataset import Dataset
from engine.envs.make import Envs
from engine.envs.spaces import is_saved_space, space_from_state
from engine.errors import ConfigError
from middleware.reward_models.learned import LearnedRewardModel
from middleware.reward_models.make import make_reward_model
from middleware.reward_models.settings import SavedSettings, models_in, settings_for
from policies.core.contract import Policy

_KEY = "reward_model.run"


class FrozenReward:
    """It estimates and never learns. Checkpoints hold all of it, so the other run is read only once."""

    name = "saved"

    def __init__(self, cfg: Mapping[str, Any], envs: Envs | Dataset, policy: Policy | None = None) -> None:
        self._settings: SavedSettings = settings_for(cfg, self.name)
        self._cfg, self._envs, self._policy = cfg, envs, policy
        self._saved: Mapping[str, Any] = {}
        self._model: Any = None

    @property
    def replaces_reward(self) -> bool:
        self.prepare()
        mode = self._saved["settings"]["mode"]
        return mode == "replace" if mode else getattr(self._model, "replaces_reward", False)

    @property
    def works_on_device(self) -> bool:
        self.prepare()
        return getattr(self._model, "works_on_device", False)

    @property
    def audited(self) -> bool:
        self.prepare()
        return getattr(self._model, "audited", False)

    def prepare(self) -> None:
        if self._model is None:
            folder, chosen = locate(self._settings.run)
            saved = self._read(saved_config(folder), checkpoint.load(chosen or checkpoint.latest(folder))["parts"])
            with TrustPolicy(folder.resolve(), False).active():
                self.load_state_dict(saved)

    def estimate(self, batch: Any) -> Any:
        self.prepare()
        return self._model.estimate(batch)

    def state_dict(self) -> dict[str, Any]:
        self.prepare()
        if not isinstance(self._model, LearnedRewardModel):
            return dict(self._saved)
        # What it has learned is fixed, but which of its calls are compiled goes on changing.
        return {**self._saved, "state": {**self._saved["state"], "compiled": self._model._plan.state_dict()}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        cfg, kind = {**self._cfg, "reward_model": state["settings"], "data": None}, state["settings"]["type"]
        if any("dataset" in each.call().supplied for each in models_in(cfg).values() if each.needs_data):
            raise ConfigError(f"{_KEY}: {kind} takes a dataset, so it cannot be frozen. Use reward_model.type={kind}.")
        self._saved, self._model = state, make_reward_model(cfg, self._envs, policy=self._policy)
        if getattr(self._model, "records_columns", False):
            raise ConfigError(f"{_KEY}: {kind} records columns, so it cannot be frozen. Use reward_model.type={kind}.")
        self._model.load_state_dict(state["state"])
        if isinstance(self._model, LearnedRewardModel) and not self._model._has_learned():
            raise ConfigError(f"{_KEY}: {self._settings.run} ended before {kind} had learned a reward.")
        if hasattr(self._model, "prepare") and getattr(self._model, "_prepares_when_frozen", True):
            self._model.prepare()

    def _read(self, cfg: Mapping[str, Any], parts: Mapping[str, Any]) -> Mapping[str, Any]:
        run, models = self._settings.run, models_in({"reward_model": _without_weights(cfg.get("reward_model") or {})})
        if cfg.get("agents"):
            raise ConfigError(f"{_KEY}: {run} has several agents, each with its own model. Give a single-agent run.")
        if not models or "reward_model" not in parts:
            raise ConfigError(f"{_KEY}: {run} learned no reward. Give a run whose config names a model that learns.")
        name = self._settings.model or (next(iter(models)) if len(models) == 1 else None)
        if name not in models:
            raise ConfigError(f"{_KEY}: {run} has {' and '.join(models)}. Choose one with reward_model.model.")
        settings, state = models[name], parts["reward_model"].get(name) if len(models) > 1 else parts["reward_model"]
        if state is None or settings.follows_episodes:
            raise ConfigError(f"{_KEY}: {name} learns no reward that could be frozen. Use reward_model.type={name}.")
        for kind in ("observation_space", "action_space"):
            if "policy" in parts and not is_saved_space(own := getattr(self._envs, kind), parts["policy"][kind]):
                theirs = space_from_state(parts["policy"][kind])
                raise ConfigError(f"{_KEY}: {run} learned its reward with the {kind} {theirs}, and this run has {own}.")
        if isinstance(settings, SavedSettings):
            return state
        return {"settings": plain({**settings.model_dump(), **settings.when_frozen}), "state": state}


def _without_weights(group: Mapping[str, Any]) -> dict[str, Any]:
    """They belong to the other run, as do the shares of it that their schedules may hold."""
    listed = isinstance(group.get("type"), list)
    return {
        key: _without_weights(value) if listed and isinstance(value, Mapping) else value
        for key, value in group.items()
        if key != "weight"
    }
