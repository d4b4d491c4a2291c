"""The user's KEY=VALUE texts, laid over what was imported."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from engine.config import documents
from engine.config.schema import setting
from engine.errors import ConfigError
from treadle.config.layers import layered
from treadle.config.load import load_config
from treadle.config.typed import Config
from treadle.importing.arguments import Settings


class Overrides:
    def __init__(self, assignments: Sequence[str]) -> None:
        self._given = documents.parse_overrides(assignments)
        for group, key in (("env", "id"), ("policy", "type")):  # env=X is short for env.id=X
            if not isinstance(self._given.setdefault(group, {}), Mapping):
                self._given[group] = {key: self._given[group]}
        self.algorithm = self._given["policy"].pop("type", None)  # it says what is imported, and changes nothing
        if not isinstance(env_id := self.get("env.id"), str):
            raise ConfigError("Name the environment with env.id=ID, as in env.id=CartPole-v1.")
        self.env_id = env_id

    def get(self, key: str) -> object:
        return setting(self._given, key, None)

    def over(self, settings: Settings) -> Settings:
        """Nested, as a file has them."""
        return layered(documents.expand(settings), self._given)

    def one_environment(self, settings: Settings) -> Settings:
        """A config to build it from, with no stack of frames."""
        env = layered(documents.expand(settings), self._given)["env"]
        return {"env": {**env, "frame_stack": 1, "frame_padding": "first"}, "eval": {"num_envs": 1}}

    def config(self, settings: Settings) -> Config:
        with TemporaryDirectory() as folder:
            path = Path(folder, "imported.yaml")
            path.write_text(documents.to_yaml(self.over(settings)), encoding="utf-8")
            return load_config(path)
