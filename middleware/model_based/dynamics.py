"""An ensemble of learned models of an environment (Chua 2018)."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from gymnasium import Space, spaces
from torch import Tensor

from engine.data.columns import Columns, take
from engine.data.moments import RunningMoments
from engine.errors import ConfigError
from engine.replay.buffer import ReplayBuffer
from engine.seeding import seeded_weights
from middleware.model_based.settings import DynamicsSettings
from middleware.reward_models.inputs import ActionFeatures
from policies.core.hooks import Phase
from policies.core.runtime import Runtime
from policies.execution.compile_plan import plan_beside_policy, work_of
from policies.execution.optimizers import Adam
from policies.execution.updater import Updater
from policies.networks.ensemble import EnsembleMLP

_LOG_VARIANCE_RANGE = (-10.0, 0.5)  # of standardised targets
_UPDATES_PER_CHECK = 50
_IMPROVEMENT = 0.99  # an error must fall below this share of the best to keep the fit going
_MOST_HELD_OUT = 5_000
_CONSTANT = 1e-10  # a variance under this gives no scale to measure by
_GOLDEN_RATIO = (5**0.5 - 1) / 2  # its multiples spread evenly over [0, 1)


def filled_slots(buffer_: ReplayBuffer) -> np.ndarray:
    return buffer_.rings.slots_at((np.arange(len(buffer_)) + 0.5) / max(len(buffer_), 1))


def is_held_out(slots: np.ndarray, share: float) -> np.ndarray:
    """By place in replay, so that a held-out row was not trained on in an earlier fit either."""
    return slots * _GOLDEN_RATIO % 1 < share


def bounded_log_variance(raw: Tensor) -> Tensor:
    """Soft bounds, so that a gradient is left on either side of them."""
    low, high = _LOG_VARIANCE_RANGE
    return low + F.softplus(high - F.softplus(high - raw) - low)


def gaussian_loss(mean: Tensor, log_variance: Tensor, target: Tensor) -> Tensor:
    """The negative log-likelihood of each number, but for a constant, weighted by its deviation (Seitzer 2022).

    Unweighted, the rows that fit already drown out new ones, which the model then puts down to noise.
    """
    return ((mean - target).square() * (-log_variance).exp() + log_variance) / 2 * (log_variance.detach() / 2).exp()


class DynamicsEnsemble:
    """Members predict the observation's change, and the reward if it `learns_reward`: as a Gaussian, or its mean.

    Rows are arrays, as replay holds them. `elites` are the members that did best on the last held-out rows.
    `steps_per_fit` tells how much fitting the run will do, and so whether compiling it pays.
    """

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        settings: DynamicsSettings,
        seed: int,
        rng: np.random.Generator,
        learns_reward: bool = True,
        steps_per_fit: int = 1,
    ) -> None:
        if not (isinstance(observation_space, spaces.Box) and observation_space.dtype.kind == "f"):
            raise ConfigError(
                f"A dynamics model predicts changes in a Box of floats, but the observations are {observation_space}. "
                "Flatten them with a wrapper in env.wrappers, or use an algorithm with no model."
            )
        self.settings, self._space, self._rng = settings, observation_space, rng
        self._learns_reward = learns_reward
        self._actions, size = ActionFeatures(action_space), observation_space.low.size
        inputs, targets = size + self._actions.size, size + learns_reward
        self._moments = {"inputs": RunningMoments((inputs,)), "targets": RunningMoments((targets,))}
        with seeded_weights(seed, "dynamics"):
            outputs = targets if settings.deterministic else 2 * targets
            self.network = EnsembleMLP(settings.members, [inputs, *settings.hidden_sizes, outputs])
        self._optimizer = Adam(list(self.network.parameters()), torch.tensor(settings.learning_rate))
        runtime, rows = Runtime.current(), settings.members * settings.batch_size
        updates = runtime.env_steps / steps_per_fit * min(settings.max_updates, settings.patience * _UPDATES_PER_CHECK)
        self._plan = plan_beside_policy(
            "The dynamics model", runtime, torch.device("cpu"), work_of(updates, rows, self.network)
        )
        phase, advice = Phase("loss", DynamicsEnsemble._loss, self._optimizer.parameters), "Lower its learning_rate."
        self._updater = Updater(self, [phase], lambda _: self._optimizer, self._plan, advice=advice, rows=rows)
        self.elites = np.arange(settings.members)[: settings.elites]

    def fit(self, rows: Columns, held_out: Columns) -> dict[str, float]:
        """Train on from the present weights until the held-out errors stop falling. Each member keeps its best."""
        for name, values in (("inputs", self._inputs(rows["obs"], rows["action"])), ("targets", self._targets(rows))):
            self._moments[name] = RunningMoments(values.shape[1:])
            self._moments[name].update(values)
        settings, (inputs, targets) = self.settings, self._examples(rows)
        examples = Columns(inputs=inputs.numpy(), targets=targets.numpy())
        chosen = self._rng.permutation(len(held_out["reward"]))[:_MOST_HELD_OUT]
        test = [each[chosen] for each in self._examples(held_out)]
        # New rows set training back at first, so the old weights are no rival: they would end the fit at once.
        best = torch.full((settings.members,), torch.inf)
        best_weights = [each.detach().clone() for each in self._optimizer.parameters]
        updates = stalled = 0
        while updates < settings.max_updates and stalled < settings.patience:
            count = min(_UPDATES_PER_CHECK, settings.max_updates - updates)
            loss = sum(self._update(examples) for _ in range(count)) / count
            errors = self._errors(*test)
            updates, stalled = updates + count, 0 if (errors < _IMPROVEMENT * best).any() else stalled + 1
            for kept, weight in zip(best_weights, self._optimizer.parameters, strict=True):
                kept[errors < best] = weight.detach()[errors < best]
            best = torch.minimum(best, errors)
        for kept, weight in zip(best_weights, self._optimizer.parameters, strict=True):
            weight.detach().copy_(kept)
        self.elites = best.argsort(stable=True)[: settings.elites].numpy()
        return {"loss": loss, "held_out_error": best[self.elites].mean().item(), "updates": updates}

    @torch.no_grad()
    def step(self, obs: np.ndarray, action: np.ndarray, members: np.ndarray) -> tuple[np.ndarray, Any]:
        """The next observation, within its bounds, and the reward of each row, by the member given for that row."""
        # Each member sees its own rows alone, padded to the most that any has.
        counts, order = np.bincount(members, minlength=self.settings.members), np.argsort(members, kind="stable")
        places = np.empty_like(order)
        places[order] = np.arange(len(order)) - np.repeat(counts.cumsum() - counts, counts)
        inputs = self._standardized("inputs", self._inputs(obs, action))
        grouped = inputs.new_zeros(len(counts), counts.max(), inputs.shape[1])
        grouped[members, places] = inputs
        mean, log_variance = self._predict(grouped)
        drawn = mean[members, places].numpy()
        if log_variance is not None:
            drawn = drawn + (log_variance[members, places] / 2).exp().numpy() * self._rng.standard_normal(drawn.shape)
        drawn = self._moments["targets"].mean + self._moments["targets"].deviation * drawn
        next_obs = np.clip(obs + drawn[:, : obs[0].size].reshape(obs.shape), self._space.low, self._space.high)
        return next_obs.astype(obs.dtype), drawn[:, -1].astype(np.float32) if self._learns_reward else None

    def state_dict(self) -> dict[str, Any]:
        parts = {name: part.state_dict() for name, part in self._parts().items()}
        return deepcopy(
            {**parts, "elites": self.elites, "compiled": self._plan.state_dict(), "rng": self._rng.bit_generator.state}
        )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, part in self._parts().items():
            part.load_state_dict(state[name])
        self.elites, self._rng.bit_generator.state = np.array(state["elites"]), state["rng"]
        if "compiled" in state:
            self._plan.load_state_dict(state["compiled"])

    def _parts(self) -> dict[str, Any]:
        return {"network": self.network, "optimizer": self._optimizer, **self._moments}

    def _update(self, examples: Columns) -> float:
        """Each member draws a minibatch of its own."""
        count = len(examples["inputs"])
        rows = self._rng.integers(count, size=self.settings.members * min(self.settings.batch_size, count))
        return self._updater.update(take(examples, rows))["loss"]

    def _loss(self, examples: Columns) -> Tensor:
        inputs, target = (examples[name].unflatten(0, (self.settings.members, -1)) for name in ("inputs", "targets"))
        mean, log_variance = self._predict(inputs)
        return ((mean - target).square() if log_variance is None else gaussian_loss(mean, log_variance, target)).mean()

    @torch.no_grad()
    def _errors(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """Each member's mean squared error."""
        mean, _ = self._predict(inputs.expand(self.settings.members, -1, -1))
        return (mean - targets).square().mean((1, 2))

    def _predict(self, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        if self.settings.deterministic:
            return self.network(inputs), None
        mean, raw = self.network(inputs).chunk(2, dim=2)
        return mean, bounded_log_variance(raw)

    def _examples(self, rows: Columns) -> tuple[Tensor, Tensor]:
        inputs = self._inputs(rows["obs"], rows["action"])
        return self._standardized("inputs", inputs), self._standardized("targets", self._targets(rows))

    def _inputs(self, obs: np.ndarray, action: np.ndarray) -> np.ndarray:
        return np.concatenate([obs.reshape(len(obs), -1), self._actions(action).numpy()], axis=1)

    def _standardized(self, name: str, values: np.ndarray) -> Tensor:
        moments = self._moments[name]
        scale = np.where(moments.variance < _CONSTANT, 1, moments.deviation)
        return torch.from_numpy(((values - moments.mean) / scale).astype(np.float32))

    def _targets(self, rows: Columns) -> np.ndarray:
        change = (rows["next_obs"] - rows["obs"]).reshape(len(rows["obs"]), -1)
        return np.concatenate([change, rows["reward"][:, None]], axis=1) if self._learns_reward else change
