"""Short runs of a config, with a record of each iteration."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

from engine import Context, Middleware, Task, stage
from engine.checkpoint import weights_sha256
from engine.seeding import global_generators_put_back
from policies import Policy, PolicyGroup
from treadle.assembly.pipeline import use_recipe
from treadle.config.typed import Config
from treadle.testing.own_state import own_state, unregistered

_ITERATIONS_THAT_TRAIN, _MOST_SECONDS = 8, 10.0


class Iteration(NamedTuple):
    weights: str
    updates: int
    values: dict[str, object]  # what was logged, and what the user's parts hold


@dataclass
class ShortRun:
    task: Task
    policy: Policy | PolicyGroup = field(init=False)
    unregistered: dict[str, object] = field(init=False)  # as the network was built
    iterations: dict[int, Iteration] = field(default_factory=dict)  # counted from 1

    @property
    def trained(self) -> list[int]:
        """The iterations from the first update on."""
        return [number for number, each in self.iterations.items() if each.updates]


def short_run(cfg: Config, folder: Path, iterations: int | None = None) -> ShortRun:
    """Go on in `folder` if it holds a run. With no `iterations`, stop once it has trained for a few."""
    out, resume = (None, folder) if folder.exists() else (folder, None)
    with global_generators_put_back(), Task().start(cfg, out=out, resume=resume) as running:
        run = ShortRun(running)
        running.use(_recorder(run, stops=iterations is None))
        run.policy = use_recipe(cfg, progress=False)
        run.unregistered = unregistered(run.policy)
        running.run(max_step=iterations)
    return run


@stage()
def _recorder(run: ShortRun, stops: bool) -> Middleware:
    seconds = 0.0

    def record(ctx: Context) -> Iterator[None]:
        nonlocal seconds
        start = perf_counter()
        yield
        seconds += (perf_counter() - start) * bool(run.iterations)  # the first may compile or fit something
        logged = {f"the logged {name}": repr(values) for name, values in ctx.metrics.items()}
        values = {**own_state(run.task.pipeline), **logged}
        run.iterations[ctx.total_step + 1] = Iteration(weights_sha256(run.policy.get_weights()), ctx.train_iter, values)
        if stops and (len(run.trained) >= _ITERATIONS_THAT_TRAIN or (seconds > _MOST_SECONDS and ctx.total_step)):
            run.task.finish = True

    return record
