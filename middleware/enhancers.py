"""The base of the config groups that turn a stage on, such as `her` and `sil`. No torch."""

from collections.abc import Mapping
from typing import Any, ClassVar

from engine.config.schema import setting
from engine.config.types import Settings
from engine.errors import ConfigError
from policies.algorithms import BUILT_IN
from policies.core.settings import TrainsOn


class EnhancerSettings(Settings):
    key: ClassVar[str]
    stages: ClassVar[Mapping[str, object]] = {}  # what the group adds to the recipe, as a config's `stages` does
    read_by: ClassVar[tuple[str, str | None]]  # its stage, and a Mark by which a user's may stand in
    algorithms: ClassVar[tuple[str, ...]]  # the built-in ones that it works with. A user's must train on the same data

    def check_with(self, config: Mapping[str, Any], trains_on: TrainsOn) -> None:
        """Refuse a config whose other groups do not suit this one."""
        kind, usual = setting(config, "policy.type"), self.algorithms
        if not (kind in usual if kind in BUILT_IN else trains_on == BUILT_IN[usual[0]][1].trains_on):
            raise ConfigError(f"{self.key} works with {' or '.join(usual)}, and not with {kind}. Set {self.key}=null.")

    @property
    def reads_data(self) -> bool:
        return False
