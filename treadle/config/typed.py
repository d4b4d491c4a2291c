"""`Config`: the type of a whole config. At run time it is EasyDict itself, and editors see its groups."""

from typing import TYPE_CHECKING, Any

from easydict import EasyDict

if TYPE_CHECKING:
    from engine.config.agent_settings import AgentSettings
    from engine.config.data_settings import DataSettings
    from engine.config.env_settings import EnvSettings
    from engine.config.parts import Part
    from engine.config.schema import EvalSettings, ReplaySettings, RunSettings
    from middleware.learn.settings import SilSettings
    from middleware.model_based.settings import MbMpoSettings, MbpoSettings
    from middleware.monitor.settings import LogSettings
    from middleware.reward_models.settings import RewardModelSettings
    from middleware.sample.settings import HerSettings
    from policies.core.settings import LearnSettings, PolicySettings
    from treadle.config.stages import StageSettings

    # At run time each group is a dict too. Which keys `policy` has depends on the algorithm, so any is let through.
    class _Data(DataSettings, dict[str, Any]): ...  # type: ignore[misc]

    class _Learn(LearnSettings, dict[str, Any]):  # type: ignore[misc]
        def __getattr__(self, name: str) -> Any: ...

    class _Policy(PolicySettings, dict[str, Any]):  # type: ignore[misc]
        learn: _Learn

        def __getattr__(self, name: str) -> Any: ...

    class Config(dict[str, Any]):
        seed: int
        env: EnvSettings
        run: RunSettings
        eval: EvalSettings
        log: LogSettings
        policy: _Policy
        reward_model: RewardModelSettings
        # A config has these only where they apply.
        replay: ReplaySettings
        data: _Data
        agents: AgentSettings
        her: HerSettings | None
        sil: SilSettings
        mbpo: MbpoSettings
        mb_mpo: MbMpoSettings
        recipe: Part
        stages: dict[str, StageSettings]

else:
    Config = EasyDict
