"""The algorithms that need several agents: centralised critics, networked PG, social influence, VDN and QMIX."""

from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from pydantic import field_validator, model_validator

from engine.config.types import Count, Fraction, Positive, Scheduled, ScheduledFraction, Settings
from policies.core.settings import (
    CollectSettings,
    LearnSettings,
    NormalizeSettings,
    OffPolicySettings,
    PolicySettings,
    TrainsOn,
)
from policies.execution.settings import OptimizerSettings
from policies.networks.settings import Activation, ActorCriticModelSettings, ModelSettings
from policies.on_policy.settings import A2CSettings, A3CSettings, IMPALASettings, PPOSettings

if TYPE_CHECKING:
    from policies.core.contract import Policy


class CentralModelSettings(ActorCriticModelSettings):
    @property
    def read_elsewhere(self) -> tuple[str, ...]:
        """By the critic."""
        sizes = "hidden_sizes" if self.built_in.critic_hidden_sizes is None else "critic_hidden_sizes"
        return "encoder", sizes, "activation", "norm", "init"

    @model_validator(mode="after")
    def _critic_has_a_layer(self) -> Self:
        if self.built_in.critic_hidden_sizes == ():
            raise ValueError("critic_hidden_sizes is empty, but a central critic needs a hidden layer. Give it one")
        return self


class CA2CSettings(A2CSettings):
    class Model(CentralModelSettings):
        pass

    class Learn(A2CSettings.Learn):
        learning_rate: Scheduled = 1e-4

    needs_agents: ClassVar[bool] = True

    discount_factor: Fraction = 0.95
    model: CentralModelSettings = CentralModelSettings()
    normalize: NormalizeSettings = NormalizeSettings()  # type: ignore[assignment]  # the critic shares no layer
    learn: Learn = Learn()


class MAPPOSettings(PPOSettings):
    class Model(CentralModelSettings):
        pass

    needs_agents: ClassVar[bool] = True
    bonus_head: ClassVar[None] = None  # type: ignore[misc]  # not a setting: the critic has no such head

    model: CentralModelSettings = CentralModelSettings()
    normalize: NormalizeSettings = NormalizeSettings()  # type: ignore[assignment]  # the critic shares no layer


class NetworkedPGSettings(PolicySettings):
    class Collect(CollectSettings):
        steps_per_env: Count = 100

    class Learn(LearnSettings):
        # Not settings: each round is one plain step.
        batch_size: ClassVar[None] = None
        adam_epsilon: ClassVar[float] = 1e-8  # type: ignore[misc]
        optimizer: ClassVar[OptimizerSettings] = OptimizerSettings()  # type: ignore[misc]

        learning_rate: Scheduled = 0.05
        mean_baseline: bool = True
        entropy_weight: Scheduled = 0.0

    trains_on: ClassVar[TrainsOn] = "episodes"
    needs_agents: ClassVar[bool] = True
    refuses_batch_norm: ClassVar[str | None] = "the agents agree on their weights, and not on running statistics"

    graph: Any = "ring"
    collect: Collect = Collect()
    learn: Learn = Learn()

    @field_validator("graph")
    @classmethod
    def _known_graph(cls, given: Any) -> Any:
        if given in ("ring", "complete"):
            return given
        if not (isinstance(given, list | tuple) and all(isinstance(e, list | tuple) and len(e) == 2 for e in given)):
            raise ValueError("should be ring, complete, or a list of edges such as [[agent_0, agent_1]]")
        return [[str(end) for end in edge] for edge in given]

    @model_validator(mode="after")
    def _weights_mean_the_same_everywhere(self) -> Self:
        for key in (key for key, wanted in self.normalize if wanted):
            raise ValueError(f"normalize.{key} would give each agent its own scale, so they could not agree. Unset it")
        return self

    def updates_per_step(self, num_envs: int) -> float:
        return 1 / (self.collect.steps_per_env * num_envs)


class VDNSettings(OffPolicySettings):
    class Model(ModelSettings):
        activation: Activation = "relu"

    class Explore(Settings):
        epsilon: ScheduledFraction = ((0, 1.0), (50_000, 0.05))

    needs_agents: ClassVar[bool] = True
    refuses_batch_norm: ClassVar[str | None] = "its statistics would count the agents that are absent"

    double: bool = True
    model: Model = Model()
    explore: Explore = Explore()


class QMIXSettings(VDNSettings):
    class Mixer(Settings):
        size: Count = 32
        hypernetwork_size: Count = 64

    mixer: Mixer = Mixer()


class InfluenceSettings(Settings):
    free_on_resume = ("policy.influence.weight",)

    weight: Scheduled = 1.0
    clip: Positive = 10.0
    divergence: Literal["kl", "jensen-shannon"] = "kl"
    memory_size: Count = 64


class _ModelsOthers(Settings):
    needs_agents: ClassVar[bool] = True
    refuses_batch_norm: ClassVar[str | None] = "it would show the model of the other agents the steps that come later"

    influence: InfluenceSettings = InfluenceSettings()
    normalize: NormalizeSettings = NormalizeSettings()  # influence.weight is relative to the rewards that the loss sees

    @model_validator(mode="after")
    def _has_labels(self) -> Self:
        if vars(self)["collect"].steps_per_env < 2:
            raise ValueError("collect.steps_per_env should be 2 or more, to hold the actions that are predicted")
        return self


def models_others(policy: "Policy") -> bool:
    return hasattr(policy.cfg, "influence")


class _LearnsOthers(Settings):
    moa_weight: Scheduled = 1.0


class MOAA3CSettings(_ModelsOthers, A3CSettings):  # type: ignore[misc]
    class Learn(_LearnsOthers, A3CSettings.Learn):
        pass

    learn: Learn = Learn()


class MOAPPOSettings(_ModelsOthers, PPOSettings):  # type: ignore[misc]
    class Learn(_LearnsOthers, PPOSettings.Learn):
        pass

    learn: Learn = Learn()


class MOAIMPALASettings(_ModelsOthers, IMPALASettings):  # type: ignore[misc]
    class Learn(_LearnsOthers, IMPALASettings.Learn):
        pass

    learn: Learn = Learn()
