"""The least memory that a config's sizes ask for, by arithmetic, so that one which cannot fit is refused at once.

Every figure is a lower bound: a run that is refused here could not have trained.
"""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from math import prod
from typing import NamedTuple

from engine.config.agent_settings import policy_settings
from engine.config.schema import setting
from engine.config.types import MEMORY
from engine.data.memory import gigabytes, memory_limit
from engine.errors import ConfigError

# Bytes
_FLOAT = 4
_WEIGHT = 4 * _FLOAT  # with its gradient, and Adam's two moments
_ROW = 32  # of a transition, apart from its observations
_OBJECT = 200  # of what Python keeps for an environment, a step or an episode
_MODULE = 4_000
_THREAD = 10**6
_ENV_PROCESS = 15 * 10**6
_TORCH_PROCESS = 100 * 10**6
_LARGEST_DEVICE = 300 * 10**9

_NARROWEST_DEFAULT = 64  # units in the first layer, dense or convolutional
_LAST_LAYERS = ("features", "latent_size", "embedding_size")
_ENSEMBLES = ("members", "ensemble_size")


class Widths(NamedTuple):
    """What the spaces add, once they are known."""

    frame_bytes: int = 1  # of one observation, unstacked
    inputs: int = 1  # those of its numbers that go straight into a dense layer
    outputs: int = 1
    stored_bytes: int = 1  # the least that replay keeps of one, which may be a stack whose frames are shared


class _Demand(NamedTuple):
    size: int  # bytes
    keys: tuple[str, ...]


def check_sizes(cfg: Mapping[str, object], widths: Widths | None = None) -> None:
    _check(_Sizes(cfg, widths or Widths()), "")
    for name in setting(cfg, "agents.policies", None) or ():
        _check(_Sizes({**cfg, "policy": policy_settings(cfg, name)}, Widths()), f"In agents.policies.{name}: ")


def _check(sizes: "_Sizes", where: str) -> None:
    limit, largest = memory_limit(), max(sizes.demands())
    on_host = setting(sizes.cfg, "run.device", "cpu") == "cpu"
    if largest.size > (limit if on_host else max(limit, _LARGEST_DEVICE)):  # a device refuses the rest by itself
        first, *others = sorted(largest.keys, key=sizes.largest, reverse=True)
        beside = " and ".join(f"{key}={sizes.shown(key)}" for key in others if sizes.largest(key) > 1)
        raise ConfigError(
            f"{where}{first} is {sizes.shown(first)}, which{beside and f' with {beside}'} would take over "
            f"{gigabytes(largest.size)}, and this machine has {gigabytes(limit)} of memory. Lower it."
        )


def _weights(sizes: list[int]) -> int:
    return sum(before * after for before, after in pairwise(sizes))


class _Sizes:
    def __init__(self, cfg: Mapping[str, object], widths: Widths) -> None:
        self.cfg, self._widths = cfg, widths
        self._stack = self._count("env.frame_stack") * widths.frame_bytes
        self._row = _ROW + 2 * self._stack

    def demands(self) -> Iterator[_Demand]:
        yield from self._processes()
        yield from self._collecting()
        yield from self._batches()
        yield from self._declared()
        for name in self.cfg.keys() - {"env", "run", "eval", "agents", "stages"}:
            yield from self._within(name)

    def largest(self, key: str) -> int:
        """A group that is set counts as one."""
        return max(self._numbers(key), default=int(isinstance(setting(self.cfg, key, None), Mapping)))

    def shown(self, key: str) -> str:
        value = setting(self.cfg, key, None)
        return f"{value:,}" if isinstance(value, int) else str(self._numbers(key))

    def _processes(self) -> Iterator[_Demand]:
        each = _MODULE if self._has("run.cluster") else _TORCH_PROCESS
        yield self._times(each, "run.collectors")
        yield self._times(each, "run.learners")
        yield self._times(_THREAD, "run.threads")

    def _collecting(self) -> Iterator[_Demand]:
        env = _ENV_PROCESS if self._has("env.subprocess") else _OBJECT + self._stack
        evaluating = min("eval.num_envs", "eval.episodes", key=self._count)
        yield self._times(env, evaluating, also="env.frame_stack")
        yield self._times(env, "env.num_envs", also="env.frame_stack")
        steps, episodes = "policy.collect.steps_per_env", "policy.collect.episodes"
        if self._has(episodes):
            tasks = filter(self._has, ["policy.collect.tasks"])
            yield self._times(_OBJECT + self._row, episodes, *tasks, also="env.frame_stack")
        elif self._has(steps):
            yield self._times(self._row, steps, "env.num_envs", also="env.frame_stack")
            yield self._times(_OBJECT, "run.collectors", "run.queue")
            yield self._times(_OBJECT, steps)

    def _declared(self) -> Iterator[_Demand]:
        """By the groups of settings."""
        stored, narrowest = _ROW + self._widths.stored_bytes, min(self._hidden("policy.model.hidden_sizes"), default=1)
        sizes = {
            "row": self._row,
            "stored row": stored,
            "trained row": self._trained_row,
            "output": _WEIGHT * narrowest,
        }
        sizes |= {"number": _ROW, "byte": 1, "module": _MODULE}
        for keys, unit in MEMORY.items():
            yield self._times(sizes[unit], *keys, also="policy.model.hidden_sizes" if unit == "output" else None)

    def _batches(self) -> Iterator[_Demand]:
        """A batch of fresh data is at most all of it. One that is drawn is as large as it says."""
        batch = "policy.learn.batch_size"
        if self._has("replay") or not self._has("policy.collect"):
            yield self._times(self._trained_row, batch, also="env.frame_stack")
        for window in ("policy.nstep", "policy.sequence.length", "policy.sequence.burn_in"):
            yield self._times(self._row, batch, window)

    @property
    def _trained_row(self) -> int:
        units = max(sum(self._numbers(f"policy.model.{name}")) for name in ("hidden_sizes", "critic_hidden_sizes"))
        return self._row + _FLOAT * units

    def _hidden(self, key: str) -> list[int]:
        return [_NARROWEST_DEFAULT] if setting(self.cfg, key, None) is None else self._numbers(key)

    def _within(self, path: str) -> Iterator[_Demand]:
        """Of the settings that mean the same in this group and in any group inside it."""
        group = setting(self.cfg, path, None)
        if not isinstance(group, Mapping) or path.endswith("kwargs"):
            return
        for name in group:
            yield from self._within(f"{path}.{name}")
        if "hidden_sizes" in group and not (path == "policy.model" and group.get("type")):
            yield from self._network(path)
        if "updates" in group:  # each on a batch that is drawn
            yield self._times(_ROW, f"{path}.batch_size")
        if path.startswith("policy."):  # a recurrent layer's gates
            yield self._times(3 * _WEIGHT * self._count(f"{path}.memory_size"), f"{path}.memory_size")
        yield self._times(_OBJECT, f"{path}.episodes_per_level")

    def _network(self, path: str) -> Iterator[_Demand]:
        key, heads = f"{path}.hidden_sizes", [f"{path}.{name}" for name in _LAST_LAYERS]
        hidden = self._hidden(key)
        copies = [each for name in _ENSEMBLES if self._has(each := f"{path}.{name}")]
        if path == "policy.model":
            yield from self._policy_layers(hidden)
        else:
            yield _Demand(_WEIGHT * _weights([1, *hidden, 1]) * prod(map(self._count, copies)), (key, *copies))
        for head in heads:
            yield _Demand(_WEIGHT * min(hidden, default=1) * self.largest(head), (head, key))

    def _policy_layers(self, hidden: list[int]) -> Iterator[_Demand]:
        """The actor's, and the critics'. What an encoder that was named makes of an observation is not known yet."""
        actor, critic = "policy.model.hidden_sizes", "policy.model.critic_hidden_sizes"
        frames = [] if isinstance(setting(self.cfg, "policy.model.encoder", None), Mapping) else ["env.frame_stack"]
        inputs = self._count(frames[0]) * self._widths.inputs if frames else 1
        each = _WEIGHT - _FLOAT * (setting(self.cfg, "policy.learn.optimizer.type", None) == "sgd")  # one moment
        yield _Demand(each * _weights([inputs, *hidden, self._widths.outputs]), (actor, *frames))
        key, layers = (actor, hidden) if setting(self.cfg, critic, None) is None else (critic, self._numbers(critic))
        size = self._count("policy.critics") * (_MODULE + each * _weights([inputs, *layers, 1]))
        if key == critic or self._has("policy.critics"):
            yield _Demand(size, (key, "policy.critics", *frames))

    def _times(self, size: int, *keys: str, also: str | None = None) -> _Demand:
        """`size` for each of the settings' product; nothing if one is not set. `also` is part of `size`."""
        return _Demand(size * prod(map(self.largest, keys)), (*keys, also) if also else keys)

    def _has(self, key: str) -> bool:
        return bool(setting(self.cfg, key, None))

    def _count(self, key: str) -> int:
        return max(self.largest(key), 1)

    def _numbers(self, key: str) -> list[int]:
        value = setting(self.cfg, key, None)
        return [each for each in (value if isinstance(value, list | tuple) else [value]) if isinstance(each, int)]
