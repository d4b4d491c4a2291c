"""Random network distillation (Burda 2019): a bonus for observations that a predictor has not yet learned."""

from collections.abc import Mapping
from copy import deepcopy
from functools import cached_property
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from engine.config.schema import EngineSettings, group, setting
from engine.data.batch import Batch, to_tensors
from engine.data.columns import select
from engine.data.moments import RunningMoments
from engine.runner.task import task
from engine.seeding import seeded_weights
from middleware import flow
from middleware.settings import RndSettings
from policies.execution.optimizers import Adam
from policies.networks.encoding import FlatEncoder
from policies.networks.models import MLP

_OBSERVATION_CLIP = 5.0


class RndRewardModel:
    """The bonus is the predictor's squared error on `next_obs`, over the running deviation of the bonus's return.

    Its settings are `cfg.reward_model` if that is of type `rnd`, and the defaults otherwise.
    """

    def __init__(self, cfg: Mapping[str, Any], observation_space: Space) -> None:
        chosen = setting(cfg, "reward_model.type", "rnd") == "rnd"
        self._settings = group(cfg, "reward_model", RndSettings) if chosen else RndSettings()
        self._seed, self._rng = EngineSettings.of(cfg).seed, task.rng("rnd")
        self._encoder = FlatEncoder(observation_space)
        self._observations, self._returns = RunningMoments((self._encoder.size,)), RunningMoments()
        self._running_returns: dict[int, np.ndarray] = {}  # by a fragment's first stream

    @cached_property
    def networks(self) -> nn.ModuleDict:
        """`fixed` and `predictor`, built on first use, so never in a process that only collects."""
        sizes = [self._encoder.size, *self._settings.hidden_sizes, self._settings.features]
        with seeded_weights(self._seed, "rnd"):
            fixed, predictor = MLP(sizes, "relu", output_gain=1), MLP(sizes, "relu", output_gain=1)
        return nn.ModuleDict({"fixed": fixed.requires_grad_(False), "predictor": predictor})

    @cached_property
    def _optimizer(self) -> Adam:
        return Adam(list(self.networks["predictor"].parameters()), torch.tensor(self._settings.learning_rate))

    @torch.no_grad()
    def observe(self, trajectories: Batch) -> None:
        """Bring both normalisers up to date with a fresh [T, envs] fragment."""
        fragment = to_tensors(trajectories)
        valid = fragment["valid"]
        features = self._encoder(select(fragment["next_obs"], valid))
        self._observations.update(features.numpy())
        returns = np.zeros(valid.shape)
        returns[valid.numpy()] = self._error(self._standardized(features)).numpy()
        running = self._running_returns.get(flow.first_stream(fragment), np.zeros(0))
        if len(running) != valid.shape[1]:
            running = np.zeros(valid.shape[1])
        for errors, stepped in zip(returns, valid.numpy(), strict=True):
            errors += running * np.where(stepped, self._settings.discount_factor, 1)
            running = errors
        self._running_returns[flow.first_stream(fragment)] = running
        self._returns.update(returns[valid.numpy()])

    @torch.no_grad()
    def estimate(self, batch: Batch) -> Tensor:
        return self._error(self._inputs(batch)) / float(self._returns.deviation)

    def update(self, batch: Batch) -> dict[str, float]:
        """One pass over the batch, in shuffled minibatches."""
        inputs = self._inputs(batch)
        losses = []
        for rows in torch.from_numpy(self._rng.permutation(len(inputs))).split(self._settings.batch_size):
            loss = self._error(inputs[rows]).mean()
            self._optimizer.step(torch.autograd.grad(loss, self._optimizer.parameters))
            losses.append(loss.item())
        return {"loss": sum(losses) / len(losses)}

    def state_dict(self) -> dict[str, Any]:
        return {
            "networks": {name: tensor.clone() for name, tensor in self.networks.state_dict().items()},
            "optimizer": self._optimizer.state_dict(),
            "observations": self._observations.state_dict(),
            "returns": self._returns.state_dict(),
            "running_returns": deepcopy(self._running_returns),
            "rng": self._rng.bit_generator.state,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.networks.load_state_dict(state["networks"])
        self._optimizer.load_state_dict(state["optimizer"])
        self._observations.load_state_dict(state["observations"])
        self._returns.load_state_dict(state["returns"])
        self._running_returns = deepcopy(state["running_returns"])
        self._rng.bit_generator.state = state["rng"]

    def _inputs(self, batch: Batch) -> Tensor:
        return self._standardized(self._encoder(to_tensors(batch)["next_obs"]))

    def _standardized(self, features: Tensor) -> Tensor:
        standard = (features.numpy() - self._observations.mean) / self._observations.deviation
        return torch.from_numpy(standard.clip(-_OBSERVATION_CLIP, _OBSERVATION_CLIP).astype(np.float32))

    def _error(self, inputs: Tensor) -> Tensor:
        return (self.networks["predictor"](inputs) - self.networks["fixed"](inputs)).square().sum(1)
