"""The stage that trains TD3-VAE's latent space, and keeps replayed latent actions true to it."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.data.batch import replace_columns
from engine.data.columns import Columns
from engine.data.transfers import to_device, to_host
from engine.errors import ConfigError, NonFiniteError
from engine.replay.buffer import ReplayBuffer
from engine.runner.context import Context
from engine.runner.declaration import Middleware
from engine.runner.marks import Mark
from engine.runner.roles import Role
from engine.runner.stage import stage
from engine.runner.task import task
from policies.continuous.td3_vae import TD3VAEPolicy
from policies.core.built import BuiltPolicy
from policies.core.contract import Policy
from policies.execution.optimizers import Adam, gradients_of

_UPDATES_PER_BOUND = 25
_ROWS_PER_BOUND = 4096


class _LatentActions:
    def __init__(self, buffer_: ReplayBuffer, policy: BuiltPolicy) -> None:
        self._buffer, self._policy, self._rng = buffer_, policy, task.rng("vae")
        self._codec, self._settings = policy.model.codec, policy.cfg.vae
        rate = torch.tensor(self._settings.learning_rate, device=policy.device)
        self._optimizer = Adam(list(self._codec.parameters()), rate)
        self._batches = 0

    def __call__(self, ctx: Context) -> None:
        if ctx.train_data is None:
            return
        turn, waiting = divmod(self._batches, self._settings.period)
        if not waiting:
            for _ in range(1 if turn else self._settings.pretrain_updates):
                self._update(ctx)
            if turn % _UPDATES_PER_BOUND == 0:
                rows = self._draw(_ROWS_PER_BOUND)
                self._codec.bound(rows.obs, rows.action, self._normal(rows))
        self._batches += 1
        rows = self._seen(ctx.train_data)
        latent, stale = self._codec.refreshed(rows.obs, rows.action, rows.latent, self._normal(rows))
        ctx.train_data = replace_columns(ctx.train_data, fresh_latent=latent)
        ctx.log("vae/stale_share", stale.float().mean())

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimizer": self._optimizer.state_dict(),
            "batches": self._batches,
            "rng": self._rng.bit_generator.state,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._optimizer.load_state_dict(state["optimizer"])
        self._batches, self._rng.bit_generator.state = state["batches"], state["rng"]

    def _update(self, ctx: Context) -> None:
        rows = self._draw(self._settings.batch_size)
        loss = self._codec.loss(rows.obs, rows.action, rows.next_obs, self._normal(rows))
        stats = to_host({"loss": loss.value, **loss.stats})
        if not math.isfinite(value := stats["loss"].item()):
            raise NonFiniteError(f"The VAE's loss is {value}. Lower policy.vae.learning_rate, or set policy.normalize.")
        self._optimizer.step(gradients_of(loss.value, self._optimizer.parameters))
        for name, stat in stats.items():
            ctx.log(f"vae/{name}", stat.item())

    def _draw(self, count: int) -> Columns:
        """Single steps, evenly, whatever the sampler draws."""
        slots = self._buffer.rings.slots_at(self._rng.random(count))
        return self._seen(self._buffer.gather(slots, device=self._buffer.device))

    def _seen(self, rows: Any) -> Columns:
        return self._policy.normalized(self._policy.on_device(rows))

    def _normal(self, rows: Columns) -> Tensor:
        draws = self._rng.standard_normal((len(rows.action), self._settings.latent_size), np.float32)
        return to_device(draws, self._policy.device)


@stage(
    roles=[Role.LEARNER],
    reads=["train_data"],
    writes=["train_data"],
    requires=Mark.STORED,
    forbids={Mark.WINDOWS: "Put it after nstep_reward_enhancer.", Mark.TRAINED_ON: "Put it before {by}."},
)
def latent_action_enhancer(cfg: Mapping[str, Any], buffer_: ReplayBuffer, policy: Policy) -> Middleware:
    """Train a TD3VAEPolicy's VAE on replay, at length before the first batch and then in turn with the policy.

    It adds `fresh_latent` to `ctx.train_data`: the stored latent action, encoded afresh where it has gone stale.
    """
    if not isinstance(policy, TD3VAEPolicy):
        raise ConfigError(f"latent_action_enhancer needs a TD3VAEPolicy, and {type(policy).__name__} has no VAE.")
    return _LatentActions(buffer_, policy)
